//! Finds out what a model needs by tracing it on small inputs, without leaving the budget.

mod timing;

use std::time::Instant;

use crate::pager::{self, Limits};
use crate::planner::plain_peak;
use crate::{Error, MIB, Measurements, Plan, Profile, Request, Result, Speeds, allocator};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Train,
    Evaluate,
}

/// The input of a pass that measures.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub phase: Phase,
    /// What to divide the image's sides by.
    pub shrink: f64,
    /// How many such images to run at once.
    pub images: usize,
}

/// A model and its worst-case input: the largest shape, with the most objects. No method changes the model.
pub trait Workload {
    /// Bytes that count against the budget now.
    fn usage(&mut self) -> Result<u64>;
    /// What the model will be used for.
    fn phases(&self) -> &'static [Phase];
    /// The pixels of a probe's image. Any constant will do if the input cannot be shrunk.
    fn pixels(&self, phase: Phase, shrink: f64) -> u64;
    /// Traces a pass under the pager.
    fn profile(&mut self, probe: Probe, limits: Limits) -> Result<Profile>;
    /// The seconds of a training pass by this plan, which nothing observes.
    fn time(&mut self, probe: Probe, plan: &Plan) -> Result<f64>;
    /// In one direction between a GPU and its host.
    fn bus_seconds_per_byte(&mut self) -> Result<f64>;
    /// Measuring has done this many of its [`STAGES`].
    fn report(&self, _done: usize) {}
}

/// Tracing a small image, tracing a large one, tracing evaluation, and timing.
pub const STAGES: usize = 4;
/// What probes divide the image's sides by.
const LADDER: [f64; 10] = [128.0, 64.0, 32.0, 16.0, 8.0, 4.0, 2.8, 2.0, 1.4, 1.0];
/// The first probe is the smallest with at least this many pixels.
const FEWEST_PIXELS: u64 = 96 * 96;
/// A larger image is not traced if it could take longer than this. Its sizes are extrapolated instead.
const LONGEST_PROBE_SECONDS: f64 = 8.0;
/// Small images are traced several at a time, up to this peak, since workspace cannot be told from noise in less.
const SEVERAL_IMAGES_PEAK: u64 = 128 * MIB;
/// Once the model alone is over the budget, all that is left is to say how much would do. Probes then get this room.
const ROOM_PAST_BUDGET: u64 = 1024 * MIB;

/// One phase's profile, with how it was taken.
struct Traced {
    profile: Profile,
    /// Every probe's `shrink` and seconds, smallest first.
    probes: Vec<(f64, f64)>,
    is_partial: bool,
}

/// Traces a small image, and then each time the largest that is known to be safe and quick.
fn climb(workload: &mut dyn Workload, phase: Phase, ceiling: u64, most_images: usize) -> Result<Traced> {
    let pixels = LADDER.map(|shrink| workload.pixels(phase, shrink) as f64);
    let (last, full) = (LADDER.len() - 1, pixels[LADDER.len() - 1]);
    let trace = |workload: &mut dyn Workload, rung: usize, images, reserve| -> Result<_> {
        let (probe, started) = (Probe { phase, shrink: LADDER[rung], images }, Instant::now());
        let profile = workload.profile(probe, Limits { ceiling, reserve })?.scaled(full / pixels[rung]);
        allocator::trim();
        Ok((profile, started.elapsed().as_secs_f64()))
    };
    let smallest = (0..last).find(|&rung| pixels[rung] >= FEWEST_PIXELS as f64).unwrap_or(last);
    let is_small_anyway = full <= 2.0 * pixels[smallest];
    let mut rung = (smallest..=last).rfind(|&rung| is_small_anyway || pixels[rung] <= pixels[smallest]).unwrap_or(last);
    // Nothing is known of the operations yet, so most of the room is kept for them.
    let reserve = ceiling.saturating_sub(workload.usage()?) / 4 * 3;
    // The first run also pays for what libraries set up once, which is no part of a step's time or memory.
    let (cold, _) = trace(workload, rung, 1, reserve)?;
    let at = |profile: &Profile, rung: usize| profile.clone().scaled(pixels[rung] / full);
    let (mut profile, seconds) = trace(workload, rung, 1, at(&cold, rung).surge_of(1))?;
    profile.rebuild_obstacle = profile.rebuild_obstacle.or(cold.rebuild_obstacle);
    let mut probes = vec![(LADDER[rung], seconds)];
    if phase == Phase::Train {
        workload.report(1);
    }

    let mut is_partial = false;
    while rung < last {
        let (room, seconds) = (ceiling.saturating_sub(workload.usage()?), probes[probes.len() - 1].1);
        // One probe cannot show how sizes grow, so a second is always worth its time.
        let is_quick = |&next: &usize| {
            seconds * pixels[next] / pixels[rung] <= LONGEST_PROBE_SECONDS || (probes.len() == 1 && next == rung + 1)
        };
        let quick: Vec<_> = (rung + 1..=last).filter(is_quick).filter(|&next| pixels[next] > pixels[rung]).collect();
        let safe = quick.iter().rfind(|&&next| at(&profile, next).working_of(1) / 4 * 5 <= room);
        let Some(&next) = safe.or(quick.first()) else { break };
        let reserve = at(&profile, next).surge_of(1).min(room / 4 * 3);
        let mut attempt = || trace(workload, next, 1, reserve);
        // An extrapolation is far too large for what stops growing, such as a number of regions. So the next size is
        // tried anyway, if a tensor past the ceiling would be refused.
        let outcome = if safe.is_some() { Some(attempt()) } else { allocator::with_limit(ceiling, attempt) };
        let (mut larger, seconds) = match outcome {
            Some(outcome) if safe.is_some() || !matches!(outcome, Err(Error::OutOfMemory(_))) => outcome?,
            _ => {
                is_partial = true;
                break;
            }
        };
        larger.trace.learn_growth(&profile.trace, pixels[next] / pixels[rung]);
        larger.rebuild_obstacle = larger.rebuild_obstacle.or(profile.rebuild_obstacle);
        (profile, rung) = (larger, next);
        probes.push((LADDER[rung], seconds));
    }

    let peak = SEVERAL_IMAGES_PEAK.min(ceiling.saturating_sub(workload.usage()?) / 2);
    let several =
        [32, 16, 8, 4].into_iter().find(|&images| images <= most_images && plain_peak(&profile, images) <= peak);
    if let Some(images) = several.filter(|_| rung == last) {
        let (several, _) = trace(workload, rung, images, profile.surge_of(images))?;
        profile =
            Profile { rebuild_obstacle: several.rebuild_obstacle.clone().or(profile.rebuild_obstacle), ..several };
    }
    Ok(Traced { profile, probes, is_partial })
}

pub fn measure(workload: &mut dyn Workload, request: &Request) -> Result<Measurements> {
    workload.report(0);
    let (cached_file, disk) = pager::file_costs(&request.backing.folder).unzip();
    let speeds = Speeds { bus: workload.bus_seconds_per_byte()?, cached_file, disk, ..Speeds::default() };
    let usage = workload.usage()?;
    let ceiling = if usage > request.ceiling() { usage + ROOM_PAST_BUDGET } else { request.ceiling() };
    let mut trace = |phase, most_images, stage| -> Result<_> {
        let wanted = workload.phases().contains(&phase);
        let traced = wanted.then(|| climb(workload, phase, ceiling, most_images)).transpose()?;
        workload.report(stage);
        Ok(traced)
    };
    let (train, evaluate) = (trace(Phase::Train, request.group, 2)?, trace(Phase::Evaluate, 1, 3)?);
    let profile = |traced: Option<&Traced>| traced.map(|traced| traced.profile.clone()).unwrap_or_default();
    let mut measured = Measurements {
        fixed: workload.usage()?,
        // Where nothing is trained, the step that is planned is a prediction.
        train: profile(train.as_ref().or(evaluate.as_ref())),
        evaluate: profile(evaluate.as_ref()),
        speeds,
        is_partial: train.iter().chain(&evaluate).any(|traced| traced.is_partial),
    };
    if let Some(train) = &train {
        match timing::calibrate(workload, request, &measured, &train.probes)? {
            Some(speeds) => measured.speeds = speeds,
            None => measured.is_partial = true,
        }
        allocator::trim();
        measured.fixed = workload.usage()?;
    }
    workload.report(STAGES);
    Ok(measured)
}
