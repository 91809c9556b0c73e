//! A model with its plan. When memory runs out all the same, the work is done again in less.

use std::sync::Arc;

use anybatch_loader::{Cache, Share};
use anybatch_memory::ActivePlan;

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
    /// `replan` says what the next try will do.
    fn persist<T>(
        &mut self,
        observer: &dyn Observer,
        work: impl Fn(&mut Self) -> Result<T>,
        replan: impl Fn(&mut Self, &str) -> Result<String>,
    ) -> Result<T> {
        loop {
            self.active.enforce(true);
            let outcome = work(self);
            self.active.enforce(false);
            let Err(Error::OutOfMemory(cause)) = outcome else {
                self.active.succeeded();
                return outcome;
            };
            self.cache.close();
            self.backend.free_caches()?;
            let next = replan(self, &cause)?;
            observer.on(Event::Trouble(&format!("memory ran out; {next}")));
        }
    }

    pub(crate) fn differentiate(
        &mut self,
        images: &Arc<Images>,
        loss_scale: f64,
        observer: &dyn Observer,
    ) -> Result<Gradient> {
        self.persist(
            observer,
            |planned| planned.backend.differentiate(Arc::clone(images), loss_scale),
            |Self { backend, active, .. }, cause| {
                active.replan(backend.usage()?, cause)?;
                backend.adopt(active.plan())?;
                Ok(format!("doing the same batch again: {}", active.plan().summary()))
            },
        )
    }

    /// `work` gets the most images to predict at once, and the loader's threads.
    pub(crate) fn infer<T>(
        &mut self,
        observer: &dyn Observer,
        work: impl Fn(&mut dyn Backend, usize, usize) -> Result<T>,
    ) -> Result<T> {
        self.persist(
            observer,
            |Self { backend, active, feeding, .. }| work(backend.as_mut(), active.plan().eval_batch, feeding.threads),
            |Self { active, .. }, cause| {
                active.replan_in_evaluation(cause)?;
                Ok(format!("evaluating again, in batches of {}", active.plan().eval_batch))
            },
        )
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
