//! Finds out what a model needs by running it on one image, without leaving the budget.

use serde::{Deserialize, Serialize};

use crate::pager::{self, Limits};
use crate::{Profile, Request, Result, allocator};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Train,
    Evaluate,
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub phase: Phase,
    /// What to divide the image's sides by.
    pub shrink: f64,
    /// How many such images to run at once.
    pub images: usize,
    pub limits: Limits,
}

/// A model and its hardest input: the largest shape, with the most objects.
pub trait Workload {
    /// Bytes that count against the budget now.
    fn usage(&mut self) -> Result<u64>;
    /// The share of the full image's pixels that a probe with this `shrink` has; 1 if the input cannot be shrunk.
    fn pixel_share(&self, phase: Phase, shrink: f64) -> f64;
    /// Runs images under a metering pager, and leaves the model as it was. The profile is for one of them.
    fn probe(&mut self, probe: Probe) -> Result<Profile>;
    /// Seconds that a byte takes to the host and back, on a device with memory of its own.
    fn bus_seconds_a_byte(&mut self) -> Result<f64>;
}

/// Seconds that a paged byte takes, out and back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PagingCosts {
    pub bus: f64,
    /// While the kernel's cache can hold the file. Both are `None` if there can be no file.
    pub cached_file: Option<f64>,
    pub disk: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurements {
    /// Bytes in use between steps: libraries, weights, gradients, the optimizer's state and the weight average.
    pub fixed: u64,
    pub train: Profile,
    pub evaluate: Profile,
    pub costs: PagingCosts,
    /// The full size was not safe to try, so the profiles are upper bounds from a smaller image.
    pub extrapolated: bool,
}

/// What probes divide the image's sides by, from the first to the last.
const LADDER: [f64; 5] = [4.0, 2.0, 1.4, 1.15, 1.0];
/// Beside operations that take this long, the cost of launching them is not worth another probe.
const LONG_PROBE_SECONDS: f64 = 0.5;
/// However noisy the probes' times, an image is never taken to be free.
const LARGEST_LAUNCH_SHARE: f64 = 0.99;
/// A ceiling that is never reached, and that sizes can still be added to.
const NO_CEILING: u64 = u64::MAX / 2;

/// Probes a small image, and then each time the largest that is known to be safe. If the full size never is, the
/// result is a bound from a smaller one, for the planner to refuse with.
pub fn measure(workload: &mut dyn Workload, request: &Request) -> Result<Measurements> {
    let (cached_file, disk) = pager::file_costs(&request.backing.folder).unzip();
    let costs = PagingCosts { bus: workload.bus_seconds_a_byte()?, cached_file, disk };
    let shares = LADDER.map(|shrink| workload.pixel_share(Phase::Train, shrink));
    let mut probe = |rung: usize, bound: Option<&Measurements>| probe_at(workload, request, LADDER[rung], bound, costs);

    // The first run also pays for what libraries set up once, which is no part of a step's time or memory.
    let first = probe(0, None)?;
    let mut bound = probe(0, Some(&first))?;
    let mut rung = 0;
    while bound.extrapolated {
        rung = match (rung + 1..LADDER.len()).rev().find(|&next| is_safe(request, &bound, shares[next])) {
            Some(largest_safe) => largest_safe,
            // With the budget passed already, one more probe does no harm, and makes the advice closer.
            None if rung == 0 && bound.fixed > request.ceiling() => 1,
            None => break,
        };
        bound = probe(rung, Some(&bound))?;
    }
    if !bound.extrapolated {
        separate_launch_time(workload, request, &mut bound)?;
    }
    Ok(bound)
}

/// Runs one image with its sides divided by `shrink`, and scales what it took up to the full size. `bound` is an
/// earlier result, which says how much room an operation needs.
fn probe_at(
    workload: &mut dyn Workload,
    request: &Request,
    shrink: f64,
    bound: Option<&Measurements>,
    costs: PagingCosts,
) -> Result<Measurements> {
    let usage = workload.usage()?;
    // Once the model alone is over the budget, all that is left is to say how much would do.
    let ceiling = if usage > request.ceiling() { NO_CEILING } else { request.ceiling() };
    let mut profile = |phase| -> Result<Profile> {
        let share = workload.pixel_share(phase, shrink);
        let reserve = match bound {
            Some(bound) => bound.train.clone().scaled(share).surge_of(1),
            // Nothing is known of the operations yet, so most of the room is kept for them.
            None => (ceiling - usage) / 4 * 3,
        };
        let limits = Limits { ceiling, reserve };
        Ok(workload.probe(Probe { phase, shrink, images: 1, limits })?.scaled(1.0 / share))
    };
    let (train, evaluate) = (profile(Phase::Train)?, profile(Phase::Evaluate)?);
    allocator::trim();
    let extrapolated = workload.pixel_share(Phase::Train, shrink) < 1.0;
    Ok(Measurements { fixed: workload.usage()?, train, evaluate, costs, extrapolated })
}

/// Whether `bound` shows that an image with this `share` of the pixels can be probed within the budget.
fn is_safe(request: &Request, bound: &Measurements, share: f64) -> bool {
    let (train, evaluate) = (bound.train.clone().scaled(share), bound.evaluate.clone().scaled(share));
    let alone = Request { batch: 1, group: 1, set_aside: 0, ..request.unforced() };
    alone.smallest_budget(&Measurements { train, evaluate, ..*bound }) <= request.budget
}

/// Small operations cost nearly as much for one image as for several. A second probe tells the two parts apart.
fn separate_launch_time(workload: &mut dyn Workload, request: &Request, measured: &mut Measurements) -> Result<()> {
    let train = &mut measured.train;
    let fits = |images: &usize| measured.fixed + 2 * train.working_of(*images) <= request.ceiling();
    let images = [4, 2].into_iter().filter(|&images| images <= request.group).find(fits);
    let Some(images) = images.filter(|_| train.seconds < LONG_PROBE_SECONDS) else { return Ok(()) };
    let limits = Limits { ceiling: request.ceiling(), reserve: train.surge_of(images) };
    let mut seconds = f64::INFINITY;
    // The first run sets up kernels for the new shapes.
    for _ in 0..2 {
        seconds = seconds.min(workload.probe(Probe { phase: Phase::Train, shrink: 1.0, images, limits })?.seconds);
    }
    let share_of_launch = 1.0 / images as f64;
    let launch_seconds = (train.seconds - seconds) / (1.0 - share_of_launch);
    train.launch_seconds = launch_seconds.clamp(0.0, train.seconds * LARGEST_LAUNCH_SHARE);
    allocator::trim();
    measured.fixed = workload.usage()?;
    Ok(())
}
