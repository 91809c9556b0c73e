//! From a job to a finished run. Nothing is written until all that can be refused has been.

pub mod demo;
mod destination;
mod job;
mod prepare;
mod stopping;
mod training_loop;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anybatch_core::Result;
use anybatch_recipe::{Interval, Length, Recipe};

use self::destination::Destination;
pub use self::job::Job;
pub use self::prepare::plan;
use self::prepare::{Prepared, prepare};
use self::stopping::Ending;
use self::training_loop::Training;
use crate::backend::{Backend, Deferral, Runtime};
use crate::data::Data;
use crate::distributed::{Collectives, exchange, hear_leader};
use crate::events::{Event, Observer, stall};
use crate::report::Journal;
use crate::store::{self, Checkpoints, Progress, RunFolder};
use crate::tasks::Evaluation;
use crate::{moved, weights};

/// A run has stalled once it has been silent for this many predicted steps, and at least this long.
const STALL_STEPS: f64 = 20.0;
const STALL_TIME: Duration = Duration::from_mins(5);

/// A run that has been accepted. Only the leader has a destination.
struct Accepted {
    data: Data,
    recipe: Recipe,
    destination: Option<Destination>,
    prepared: Prepared,
}

/// Trains, and returns the run folder.
pub fn train(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<PathBuf> {
    let journal = &Journal::new(observer);
    let Accepted { data, recipe, destination, mut prepared } = accept(job, runtime, journal)?;
    let backend = prepared.planned.backend.as_mut();
    let out = agree_on_folder(destination.as_ref(), backend)?;
    let folder = destination.map(|own| open_folder(job, &own, &recipe, journal)).transpose()?;
    let progress = restore(folder.as_ref(), Progress::at_start(&recipe, data.digest(&recipe)), backend, journal)?;

    let (length, done, budget) = (prepared.length, progress.step, prepared.planned.active.budget());
    let resumed = if done > 0 { format!(", resumed after step {done}") } else { String::new() };
    journal.on(Event::Fact("run", &format!("{}{resumed}", out.display())));
    if folder.is_some() {
        journal.open(&out, recipe.to_toml()?, done);
    }
    journal.on(Event::Started { done, steps: length.steps, epochs: length.epochs(), budget });

    let worker = &job.placement.worker;
    let loader = prepared.loader(&data, &recipe, done);
    let patience = Duration::try_from_secs_f64(prepared.forecast.step_seconds() * STALL_STEPS).unwrap_or_default();
    let deferral = Deferral::begin(runtime, worker.leads() && worker.rendezvous.is_none())?;
    // In a worker of ours it lasts until the process ends, or the parent's SIGTERM could cut off its report of a failure.
    let deferral = &if worker.rendezvous.is_some() { deferral.until_exit() } else { deferral };
    let outcome = stall::watch(patience.max(STALL_TIME), journal, |observer| {
        Training {
            recipe: &recipe,
            length,
            split: &data.sampled,
            input: &prepared.input,
            evaluation: &Evaluation::new(&recipe, Arc::clone(&data.val), worker),
            eval_every: job.eval_every,
            checkpoint_every: job.checkpoint_every,
            planned: &mut prepared.planned,
            folder,
            observer,
            journal,
            deferral,
        }
        .run(loader, progress)
    });

    let are_in_step = outcome.is_ok();
    let checkpoint = worker.leads().then(|| Checkpoints::of(&out).newest()).flatten().map(|newest| newest.step);
    let outcome = Ending { run: &out, checkpoint, leads: worker.leads(), budget }.announce(outcome, journal);
    if are_in_step {
        // The first worker to end takes the others with it, so none may before the leader has saved.
        exchange(prepared.planned.backend.as_mut(), &())?;
    }
    outcome.map(|()| out)
}

fn accept(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Accepted> {
    let (data, recipe) = job.open(runtime, observer).map_err(|error| match &job.out {
        Some(run) if job.may_resume() => moved::explain_for_resume(error, run, &job.data),
        _ => error,
    })?;
    let steps = Length::of(&recipe, data.an_epoch(&recipe)).steps;
    let worker = &job.placement.worker;
    // Where no launcher would end the others after the leader's refusal, they come to it themselves.
    let chooses = worker.leads() || !worker.launcher.supervises();
    let destination = chooses.then(|| destination::choose(job, &recipe, steps, &data)).transpose()?;
    let destination = destination.filter(|_| worker.leads());
    if let Some(Destination { path, resumes: false, .. }) = destination.as_ref().filter(|_| job.resume) {
        observer
            .on(Event::Fact("note", &format!("there is no run in {} to resume, so a new run starts", path.display())));
    }
    let run = destination.as_ref().map(|own| &own.path).or(job.out.as_ref());
    let loaded = weights::for_training(&recipe, run.and_then(|run| stand_in(run)), runtime, observer)?;
    let newest = destination.as_ref().and_then(|own| own.newest.as_ref());
    let prepared = prepare(job, &data, &loaded, newest.map_or(&[][..], |own| &own.plans[..]), runtime, observer)?;
    for (heading, text) in prepared.forecast.lines() {
        observer.on(Event::Fact(heading, &text));
    }
    let steps_left = steps.saturating_sub(newest.map_or(0, |own| own.step));
    job.placement.check_paging(prepared.planned.active.plan(), steps_left)?;
    Ok(Accepted { data, recipe, destination, prepared })
}

/// The run's own weights, if it has a checkpoint to replace them with.
fn stand_in(run: &Path) -> Option<PathBuf> {
    Checkpoints::of(run).newest().map(|_| run.join(store::LAST)).filter(|file| store::damage::is_whole(file))
}

/// The leader's folder. Once all workers have come this far, none will refuse.
fn agree_on_folder(destination: Option<&Destination>, collectives: &mut dyn Collectives) -> Result<PathBuf> {
    let heard = hear_leader(collectives, &destination.map(|own| own.path.to_string_lossy().into_owned()))?;
    Ok(destination.map_or_else(|| heard.unwrap_or_default().into(), |own| own.path.clone()))
}

fn open_folder(job: &Job, destination: &Destination, recipe: &Recipe, observer: &dyn Observer) -> Result<RunFolder> {
    if let Some(shorter) = destination.outgrown_length(recipe) {
        observer.on(Event::Warning(&format!(
            "the run had {shorter}; from here on, the learning rate follows the schedule of the longer run"
        )));
    }
    RunFolder::open(&destination.path, destination.resumes, recipe, job.checkpoint_every != Interval::Never)
}

/// Brings every worker to the leader's newest checkpoint, or to its first weights.
fn restore(
    folder: Option<&RunFolder>,
    start: Progress,
    backend: &mut dyn Backend,
    observer: &dyn Observer,
) -> Result<Progress> {
    let stored = folder.map(|folder| folder.checkpoints.load(backend, observer)).transpose()?.flatten();
    if stored.is_none() && folder.is_some_and(RunFolder::has_rows) {
        observer.on(Event::Warning("the run stopped before its first checkpoint, so it starts again"));
    }
    let progress = hear_leader(backend, &stored.unwrap_or(start))?;
    folder.into_iter().try_for_each(|folder| folder.rewind(&progress, observer))?;
    backend.broadcast_state().map(|()| progress)
}
