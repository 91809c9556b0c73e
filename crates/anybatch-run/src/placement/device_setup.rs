//! Puts a model on its device, and plans how it will run there.

use anybatch_core::{Error, Result};
use anybatch_loader::{Cache, Reuse, Share};
use anybatch_memory::pager::cache_folder;
use anybatch_memory::{ActivePlan, Measurements, Request, measure_once};
use anybatch_recipe::Recipe;
use serde::{Deserialize, Serialize};

use super::probe::Probed;
use super::{Feeding, Placement, PlannedModel, WorstCase};
use crate::backend::{DeviceInfo, Loaded, Runtime};
use crate::distributed::{Collectives, Division, Offer, exchange};
use crate::events::{Event, Observer};

/// What the workers must have in common, beside the recipe.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Work {
    /// A digest of the images and labels.
    pub(crate) data: String,
    pub(crate) eval_every: String,
}

pub(crate) struct DeviceSetup<'a> {
    placement: &'a Placement,
    work: Work,
    pub(crate) device: DeviceInfo,
    runtime: &'a dyn Runtime,
    observer: &'a dyn Observer,
}

/// Probes run up to a group of images, and larger groups than this are measured alike.
const MOST_PROBED: usize = 64;

/// All that measurements depend on.
fn subject(recipe: &Recipe, fingerprint: &str, worst_case: WorstCase, device: &DeviceInfo) -> String {
    let Recipe { model, architecture, backbone, precision, freeze, optimizer, sections, eval, .. } = recipe;
    let kept = (
        recipe.classes.len(),
        recipe.ema_decay > 0.0,
        recipe.group < recipe.batch,
        recipe.group.min(MOST_PROBED).ilog2(),
    );
    let model = (model, architecture, fingerprint, backbone, precision, freeze, optimizer, sections, eval, kept);
    format!("{} {} {model:?} {worst_case:?}", device.kind, device.software)
}

impl<'a> DeviceSetup<'a> {
    pub(crate) fn open(
        placement: &'a Placement,
        work: Work,
        runtime: &'a dyn Runtime,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        Ok(Self { placement, work, device: runtime.open_device(&placement.device)?, runtime, observer })
    }

    /// `host_bytes` is what the data takes beside the model, and `reuse_within` how it would use room for a cache.
    pub(crate) fn place(
        &self,
        recipe: &Recipe,
        worst_case: WorstCase,
        host_bytes: impl Fn(Feeding, Share, Reuse) -> u64,
        reuse_within: impl Fn(Feeding, Share, u64) -> Reuse,
    ) -> Result<PlannedModel> {
        let Self { placement, device, observer, .. } = self;
        let (budget, warning) = placement.budget(device)?;
        warning.inspect(|warning| observer.on(Event::Trouble(warning)));
        if placement.worker.ranks == 1 {
            observer.on(Event::Fact("device", &device.name));
        }
        let mut request = placement.request(device, budget, recipe.batch, recipe.group);
        request.check()?;
        let mut backend = self.runtime.load(recipe, budget, request.backing.clone(), &placement.worker)?;
        self.check_agreement(backend.as_mut(), recipe)?;
        let loaded = backend.loaded()?;
        if let Some(lacking) = loaded.fresh.first().filter(|_| worst_case.train_canvas.is_none()) {
            let (file, remedy) = (&recipe.weights, "restore the run's own weights, recipe.toml and model code");
            return Err(Error::Refused(format!("{file} has no weights for {lacking}; {remedy}")));
        }
        self.tell_of_weights(recipe, &loaded);
        let is_in_budget = device.capacity.is_none() || device.integrated;
        let set_aside = |feeding, share, reuse| if is_in_budget { host_bytes(feeding, share, reuse) } else { 0 };
        let [.., leanest] = placement.feedings(recipe.batch);
        request.set_aside = set_aside(leanest, Share::ALL, Reuse::default());

        let lease = request.lease();
        lease.as_ref().and_then(anybatch_memory::Lease::warning).inspect(|text| observer.on(Event::Warning(text)));
        let (mut probed, cache) = (
            Probed { backend: backend.as_mut(), worst_case, observer: *observer },
            cache_folder().join("measurements"),
        );
        let subject = subject(recipe, &loaded.fingerprint, worst_case, device);
        let mut measured = measure_once(&mut probed, &request, &cache, &subject)?;
        let division = Division { batch: recipe.batch, group: recipe.group, ranks: placement.worker.ranks };
        let request_for = |share: Share| {
            let own = share.of(recipe.batch, recipe.batch);
            // A worker with no images still evaluates.
            let (batch, shared) = (own.len().max(1), division.is_shared(&own));
            let set_aside = set_aside(leanest, share, Reuse::default());
            Request { batch, group: recipe.group.min(batch), shared, set_aside, ..request.clone() }
        };
        let before = backend.usage()?;
        let share = self.agree_on_shares(division, backend.as_mut(), &measured, request_for)?;
        // A sync group has buffers of its own.
        measured.fixed += backend.usage()?.saturating_sub(before);
        let (mut request, feeding) = placement
            .share_out(&request_for(share), &measured, |feeding| set_aside(feeding, share, Reuse::default()))?;
        let reuse = reuse_within(feeding, share, Placement::room_for_images(&request, &measured)?);
        request.set_aside = set_aside(feeding, share, reuse);
        let active = ActivePlan::new(request, measured, lease)?;
        backend.adopt(active.plan())?;
        Ok(PlannedModel { backend, active, feeding, cache: Cache::new(reuse), share })
    }

    fn tell_of_weights(&self, recipe: &Recipe, Loaded { fresh, notes, .. }: &Loaded) {
        for note in notes {
            self.observer.on(Event::Warning(note));
        }
        if !fresh.is_empty() {
            let is_published = recipe.spec.weights.iter().any(|published| published.name == recipe.weights);
            let (file, fresh) = (if is_published { &recipe.model } else { &recipe.weights }, fresh.join(", "));
            let warning = format!("{file} has no weights that fit these, so they keep their initial values: {fresh}");
            self.observer.on(Event::Warning(&warning));
        }
    }

    /// Workers on other machines have flags and files of their own. This comes before any message that depends on them.
    fn check_agreement(&self, collectives: &mut dyn Collectives, recipe: &Recipe) -> Result<()> {
        // The leader's weights are the ones used, wherever the others found theirs.
        let all = exchange(collectives, &(Recipe { weights: String::new(), ..recipe.clone() }, self.work.clone()))?;
        let (leaders_recipe, leaders_work) = &all[0];
        for (rank, (recipe, work)) in all.iter().enumerate() {
            let mut differences: Vec<_> =
                recipe.differences(leaders_recipe).iter().map(|difference| format!("its {difference}")).collect();
            differences.extend((work.data != leaders_work.data).then(|| "it has different images or labels".into()));
            let interval = "it has a different --eval-every";
            differences.extend((work.eval_every != leaders_work.eval_every).then(|| interval.into()));
            if !differences.is_empty() {
                return Err(Error::Refused(format!(
                    "worker {rank} differs from worker 0: {}; give every worker the same command and data",
                    differences.join(", ")
                )));
            }
        }
        Ok(())
    }

    fn agree_on_shares(
        &self,
        division: Division,
        collectives: &mut dyn Collectives,
        measured: &Measurements,
        request_for: impl Fn(Share) -> Request,
    ) -> Result<Share> {
        if division.ranks == 1 {
            return Ok(Share::ALL);
        }
        let plan_for = |end| anybatch_memory::rough_plan(&request_for(Share { start: 0, end }), measured).ok();
        let seconds = division.amounts().map(|images| plan_for(images).map(|plan| plan.step_seconds)).collect();
        // As the plain step takes it at an even share, which includes what launching its operations costs.
        let even = division.batch.div_ceil(division.ranks);
        let seconds_an_image =
            plan_for(even).map_or(measured.speeds.pace, |plan| plan.whole_step_seconds / even as f64);
        let kind = self.device.kind.clone();
        let shares = division.shares(&exchange(collectives, &Offer { kind, seconds_an_image, seconds })?);
        collectives.divide(&shares)?;
        let (earlier, own) = shares.split_at(self.placement.worker.rank);
        let start = earlier.iter().sum();
        Ok(Share { start, end: start + own[0] })
    }
}
