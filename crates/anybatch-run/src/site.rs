//! Puts a model on its device, and plans how it will run there.

use anybatch_loader::{Cache, Reuse};
use anybatch_memory::pager::cache_folder;
use anybatch_memory::{Fitting, measure_once};

use crate::placed::Placed;
use crate::placement::Feeding;
use crate::probe::{Hardest, Probed};
use crate::recipe::Recipe;
use crate::{Budget, DeviceInfo, Event, Observer, Placement, Result, Runtime};

pub(crate) struct Site<'a> {
    placement: &'a Placement,
    pub(crate) device: DeviceInfo,
    runtime: &'a dyn Runtime,
    observer: &'a dyn Observer,
}

/// All that measurements depend on.
fn subject(recipe: &Recipe, hardest: Hardest, device: &DeviceInfo) -> String {
    let Recipe { model, backbone, precision, freeze, optimizer, loss, rcnn, eval, .. } = recipe;
    let kept = (recipe.classes.len(), recipe.ema_decay > 0.0, recipe.group < recipe.batch);
    let model = (model, backbone, precision, freeze, optimizer, loss, rcnn, eval, kept);
    format!("{} {} {model:?} {hardest:?}", device.name, device.software)
}

impl<'a> Site<'a> {
    pub(crate) fn open(placement: &'a Placement, runtime: &'a dyn Runtime, observer: &'a dyn Observer) -> Result<Self> {
        Ok(Self { placement, device: runtime.open_device(placement.device.as_deref())?, runtime, observer })
    }

    /// `host_bytes` is what the data takes beside the model, and `reuse_within` how it would use room for a cache.
    pub(crate) fn place(
        &self,
        recipe: &Recipe,
        hardest: Hardest,
        host_bytes: impl Fn(Feeding, Reuse) -> u64,
        reuse_within: impl Fn(Feeding, u64) -> Reuse,
    ) -> Result<Placed> {
        let Self { placement, device, observer, .. } = self;
        let (budget, warning) = placement.budget(device)?;
        warning.inspect(|warning| observer.on(Event::Warning(warning)));
        observer.on(Event::Fact("device", &device.name));
        let mut request = placement.request(device, budget, recipe.batch, recipe.group);
        request.check()?;
        let mut backend = self.runtime.load(recipe, budget, request.backing.clone())?;
        if let fresh @ [_, ..] = &backend.fresh_tensors()?[..] {
            let message =
                format!("{} has nothing that fits these, which start afresh: {}", recipe.weights, fresh.join(", "));
            observer.on(Event::Warning(&message));
        }
        let set_aside = |feeding, reuse| if device.capacity.is_some() { 0 } else { host_bytes(feeding, reuse) };
        let [.., leanest] = placement.feedings(recipe.batch);
        request.set_aside = set_aside(leanest, Reuse::default());

        let lease = request.lease();
        let (mut probed, cache) = (Probed { backend: backend.as_mut(), hardest }, cache_folder().join("measurements"));
        let measured = measure_once(&mut probed, &request, &cache, &subject(recipe, hardest, device))?;
        if placement.memory == Budget::Squeezed {
            let whole = anybatch_memory::plan(&request, &measured)?.whole_peak_bytes;
            request.budget = budget.min(whole.midpoint(request.smallest_budget(&measured)));
        }
        let (mut request, feeding) =
            placement.share_out(&request, &measured, |feeding| set_aside(feeding, Reuse::default()))?;
        let reuse = reuse_within(feeding, Placement::room_for_images(&request, &measured)?);
        request.set_aside = set_aside(feeding, reuse);
        let fitting = Fitting::new(request, measured, lease)?;
        backend.adopt(fitting.plan())?;
        Ok(Placed { backend, fitting, feeding, cache: Cache::new(reuse) })
    }
}
