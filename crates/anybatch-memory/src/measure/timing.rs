//! Finds a device's [`Speeds`] from warm passes that nothing observes.
//!
//! A small pass is mostly the host's time, and a large one mostly the device's. The speeds are those at which
//! replaying the trace gives both times.

use super::{Phase, Probe, Workload};
use crate::planner::{Estimator, Way, plain_peak};
use crate::{Coupling, Error, Measurements, Profile, Request, Result, Speeds};

/// The large pass is on the largest image whose trace took no longer than this.
const LONGEST_TRACE_SECONDS: f64 = 4.0;
/// A pass gets more images until it would take about this long.
const WANTED_SECONDS: f64 = 0.8;
/// Setting up kernels for new shapes hardly shows in a pass of this length, so it is not repeated.
const SINGLE_RUN_SECONDS: f64 = 2.0;
/// What is believable, in seconds.
const LAUNCH_RANGE: (f64, f64) = (2e-6, 1e-3);
const PACE_RANGE: (f64, f64) = (1e-14, 1e3);
/// However noisy the times, launching is never taken for more than this fraction of the large pass.
const LARGEST_LAUNCH_FRACTION: f64 = 0.9;

struct Pass {
    request: Request,
    measured: Measurements,
    way: Way,
    seconds: f64,
}

impl Pass {
    /// The largest value in `range` at which the replay takes no longer than the pass did.
    fn solve(&mut self, (mut low, mut high): (f64, f64), speeds: impl Fn(f64) -> Speeds) -> f64 {
        for _ in 0..16 {
            let middle = (low * high).sqrt();
            self.measured.speeds = speeds(middle);
            let seconds = Estimator::new(&self.request, &self.measured).estimate(&self.way).seconds;
            *(if seconds <= self.seconds { &mut low } else { &mut high }) = middle;
        }
        low
    }
}

fn shrunk(workload: &dyn Workload, measured: &Measurements, shrink: f64) -> Profile {
    let fraction = workload.pixels(Phase::Train, shrink) as f64 / workload.pixels(Phase::Train, 1.0) as f64;
    measured.train.clone().scaled(fraction)
}

/// `None` if the pass does not fit.
fn run(workload: &mut dyn Workload, request: &Request, measured: &Measurements, probe: Probe) -> Result<Option<Pass>> {
    let train = Profile { coupling: Coupling::Unknown(String::new()), ..shrunk(workload, measured, probe.shrink) };
    let measured = Measurements { train, evaluate: Profile::default(), fixed: workload.usage()?, ..*measured };
    let (batch, group) = (probe.images, probe.images);
    let request = Request { batch, group, shared: false, set_aside: 0, ..request.unforced() };
    let Ok((way, plan)) = Estimator::new(&request, &measured).choose(false) else { return Ok(None) };
    let mut seconds = f64::INFINITY;
    for _ in 0..2 {
        match workload.time(probe, &plan) {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            outcome => seconds = seconds.min(outcome?),
        }
        if seconds > SINGLE_RUN_SECONDS {
            break;
        }
    }
    Ok(Some(Pass { request, measured, way, seconds }))
}

/// `probes` are the `shrink` and seconds of each trace, smallest first. `None` if no pass fits in the budget.
pub(super) fn calibrate(
    workload: &mut dyn Workload,
    request: &Request,
    measured: &Measurements,
    probes: &[(f64, f64)],
) -> Result<Option<Speeds>> {
    let mut probe = Probe { phase: Phase::Train, shrink: probes[0].0, images: measured.train.fewest_images };
    let Some(mut small) = run(workload, request, measured, probe)? else { return Ok(None) };
    let mut large = None;
    if let Some(&(shrink, _)) =
        probes[1..].iter().rfind(|(_, seconds)| *seconds <= LONGEST_TRACE_SECONDS).or(probes.get(1))
    {
        probe.shrink = shrink;
        large = run(workload, request, measured, probe)?;
    }
    let (profile, room) = (shrunk(workload, measured, probe.shrink), request.ceiling().saturating_sub(measured.fixed));
    loop {
        let seconds = large.as_ref().unwrap_or(&small).seconds;
        let most = request.group.min((probe.images as f64 * WANTED_SECONDS / seconds) as usize);
        let halvings = std::iter::successors(Some(most), |images| Some(images / 2));
        let mut more = halvings.take_while(|&images| images >= 2 * probe.images);
        let Some(images) = more.find(|&images| plain_peak(&profile, images) <= room / 4 * 3) else { break };
        probe.images = images;
        let Some(pass) = run(workload, request, measured, probe)? else { break };
        large = Some(pass);
    }

    let mut speeds = measured.speeds;
    let operations = measured.train.trace.operations.len().max(1) as f64;
    let most_launch = large.as_ref().unwrap_or(&small).seconds / operations * LARGEST_LAUNCH_FRACTION;
    speeds.launch = speeds.launch.min(most_launch);
    let Some(mut large) = large else {
        return Ok(Some(Speeds { pace: small.solve(PACE_RANGE, |pace| Speeds { pace, ..speeds }), ..speeds }));
    };
    for _ in 0..4 {
        speeds.pace = large.solve(PACE_RANGE, |pace| Speeds { pace, ..speeds });
        speeds.launch = small.solve(LAUNCH_RANGE, |launch| Speeds { launch, ..speeds }).min(most_launch);
    }
    Ok(Some(Speeds { pace: large.solve(PACE_RANGE, |pace| Speeds { pace, ..speeds }), ..speeds }))
}
