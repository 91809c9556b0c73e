//! A model with its plan. When memory runs out all the same, the work is done again in less.

use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_loader::{Cache, Share};
use anybatch_memory::{ActivePlan, Phase, Plan};

use super::Feeding;
use crate::backend::{Backend, Gradient, Images, Model};
use crate::events::{Event, Observer};

pub(crate) struct PlannedModel {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) active: ActivePlan,
    pub(crate) feeding: Feeding,
    pub(crate) cache: Cache,
    pub(crate) share: Share,
}

impl PlannedModel {
    /// Decoded images give way to the model.
    fn run<T>(
        &mut self,
        phase: Phase,
        observer: &dyn Observer,
        work: impl Fn(&mut dyn Backend, &Plan) -> Result<T>,
    ) -> Result<T> {
        let Self { backend, active, cache, .. } = self;
        let attempt = |backend: &mut (dyn Backend + 'static), plan: &Plan| {
            let outcome = work(backend, plan);
            if matches!(outcome, Err(Error::OutOfMemory(_))) {
                cache.close();
            }
            outcome
        };
        active.run(backend.as_mut(), phase, attempt, |warning| observer.on(Event::Trouble(&warning)))
    }

    pub(crate) fn differentiate(
        &mut self,
        images: &Arc<Images>,
        loss_scale: f64,
        observer: &dyn Observer,
    ) -> Result<Gradient> {
        let gradient =
            self.run(Phase::Train, observer, |backend, _| backend.differentiate(Arc::clone(images), loss_scale))?;
        gradient.warnings.iter().for_each(|warning| observer.on(Event::Trouble(warning)));
        Ok(gradient)
    }

    /// `work` gets the most images to predict at once, and the loader's threads.
    pub(crate) fn infer<T>(
        &mut self,
        observer: &dyn Observer,
        work: impl Fn(&mut dyn Model, usize, usize) -> Result<T>,
    ) -> Result<T> {
        let threads = self.feeding.threads;
        self.run(Phase::Evaluate, observer, |backend, plan| work(backend, plan.eval_batch, threads))
    }
}
