//! A model with its plan. When memory runs out all the same, the work is done again in less.

use std::sync::Arc;

use anybatch_loader::{Cache, Share};
use anybatch_memory::{ActivePlan, Phase, Plan};

use crate::evaluate::{Evaluation, Tally};
use crate::placement::Feeding;
use crate::{Backend, Error, Event, Gradient, Images, Observer, Result};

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
        self.run(Phase::Train, observer, |backend, _| backend.differentiate(Arc::clone(images), loss_scale))
    }

    /// `work` gets the most images to predict at once, and the loader's threads.
    pub(crate) fn infer<T>(
        &mut self,
        observer: &dyn Observer,
        work: impl Fn(&mut dyn Backend, usize, usize) -> Result<T>,
    ) -> Result<T> {
        let threads = self.feeding.threads;
        self.run(Phase::Evaluate, observer, |backend, plan| work(backend, plan.eval_batch, threads))
    }

    /// This worker's part of an evaluation.
    pub(crate) fn tally(
        &mut self,
        evaluation: &Evaluation<'_>,
        observer: &dyn Observer,
        is_interrupted: &dyn Fn() -> Result<bool>,
    ) -> Result<Tally> {
        self.infer(observer, |backend, batch, threads| {
            evaluation.run(backend, batch, threads, observer, is_interrupted)
        })
    }
}
