use proptest::prelude::{Just, ProptestConfig, Strategy as _, prop, prop_assert, prop_assert_eq, proptest};

use super::*;
use crate::example::chain;
use crate::{ActivePlan, Coupling, Error, Executor, Phase, Profile, Speeds};

const GIB: u64 = 1024 * MIB;

/// About a gibibyte and a second per image, in ten equal modules, beside a gibibyte of fixed memory.
fn model(coupling: Coupling) -> Measurements {
    let speeds = Speeds { launch: 5e-4, pace: 1.0, bus: 0.0, cached_file: Some(1e-9), disk: Some(4e-9) };
    let train = chain(10, 24 * MIB, coupling);
    Measurements { fixed: GIB, train, evaluate: Profile::default(), speeds, is_partial: false }
}

fn request(batch: usize, budget: u64) -> Request {
    let backing = Backing { host: None, folder: "pages".into() };
    Request {
        batch,
        group: batch,
        shared: false,
        budget,
        set_aside: 0,
        backing,
        file_cache: 0,
        strategy: None,
        micro_batch: None,
        may_page: true,
    }
}

fn on_gpu(budget: u64, host: u64) -> Request {
    Request { backing: Backing { host: Some(host), folder: "pages".into() }, ..request(16, budget) }
}

#[test]
fn the_plain_step_holds_what_it_saves_and_two_gradients() {
    let plan = plan(&request(16, 20 * GIB), &model(Coupling::BatchNorm)).unwrap();
    assert_eq!((plan.strategy, plan.peak_bytes, plan.segments.len()), (Strategy::Whole, GIB + 16 * 42 * 24 * MIB, 0));
    assert!((plan.step_seconds - (16.0 + 81.0 * 5e-4)).abs() < 1e-9, "{}", plan.step_seconds);
}

#[test]
fn the_batch_is_cut_last_unless_that_is_free() {
    let chosen = |coupling, mebibytes| plan(&request(16, mebibytes * MIB), &model(coupling)).unwrap();
    let split = chosen(Coupling::Counts, 6000);
    assert_eq!((split.strategy, split.micro_batch, split.sync_batch_norm), (Strategy::Split, 4, false));
    let plans = [14_000, 8000, 3000, 2000].map(|mebibytes| chosen(Coupling::BatchNorm, mebibytes));
    let strategies = [Strategy::Rebuild, Strategy::Recompute, Strategy::Offload, Strategy::Page];
    assert_eq!(plans.each_ref().map(|plan| plan.strategy), strategies);
    assert_eq!(plans.each_ref().map(|plan| plan.micro_batch == 16), [true, true, true, false]);
    assert!(
        plans[0].rebuilt.len() == 6 && plans[0].slowdown() < 1.03,
        "it rebuilds no more than it must: {:?}",
        plans[0]
    );
    assert!(!plans[1].rebuilt.is_empty() && plans[1].recomputed.len() < 10, "it mixes");
}

#[test]
fn a_fast_bus_hides_offloading_and_a_slow_one_does_not() {
    let chosen = |bus| {
        let measured = model(Coupling::BatchNorm);
        plan(&on_gpu(8 * GIB, 64 * GIB), &Measurements { speeds: Speeds { bus, ..measured.speeds }, ..measured })
            .unwrap()
    };
    let (fast, slow) = (chosen(1e-10), chosen(1e-7));
    assert_eq!((fast.strategy, fast.recomputed.len(), fast.filed_bytes), (Strategy::Offload, 0, 0));
    assert!(fast.slowdown() < 1.02 && fast.host_bytes == fast.offloaded_bytes, "{fast:?}");
    assert_eq!(slow.strategy, Strategy::Recompute);
}

#[test]
fn what_host_memory_cannot_hold_goes_to_the_file() {
    let forced = Request { strategy: Some(Strategy::Offload), ..on_gpu(8 * GIB, 4 * GIB) };
    let plan = plan(&forced, &model(Coupling::BatchNorm)).unwrap();
    assert_eq!((plan.offloaded_bytes, plan.host_bytes + plan.filed_bytes), (15 * GIB, 15 * GIB));
    assert!((3 * GIB..=4 * GIB).contains(&plan.host_bytes));
}

#[test]
fn an_unknown_coupling_is_never_cut_and_says_why() {
    let measured = model(Coupling::Unknown("it is contrastive".into()));
    let uncut = plan(&Request { micro_batch: Some(1), ..request(16, 4 * GIB) }, &measured).unwrap();
    assert_eq!(uncut.micro_batch, 16);
    assert!(uncut.notes[0].contains("it is contrastive"));
    let refusal = plan(&request(16, 2 * GIB), &measured).unwrap_err().to_string();
    assert!(refusal.contains("cannot be cut, because it is contrastive"), "{refusal}");
}

/// The first nine modules are the network, and the last is the loss.
fn with_a_network(loss_obstacle: Option<&str>) -> Measurements {
    let mut measured = model(Coupling::Counts);
    measured.train.network = (0..9).map(|module| module.to_string()).collect();
    measured.train.loss_obstacle = loss_obstacle.map(str::to_owned);
    measured
}

#[test]
fn the_loss_is_cut_only_if_it_can_be_and_the_outputs_are_too_large_to_gather() {
    let cut = |budget, measured| plan(&Request { micro_batch: Some(1), ..request(16, budget) }, &measured);
    let (gathered, both) = (cut(8 * GIB, with_a_network(None)).unwrap(), cut(3 * GIB, with_a_network(None)).unwrap());
    assert_eq!((gathered.network.len(), both.network.len()), (9, 0));
    // Four saved tensors and a result, each with its gradient, and the images.
    assert_eq!(gathered.peak_bytes - both.peak_bytes, 16 * (2 * 5 + 1) * 24 * MIB);
    assert!(gathered.step_seconds > 1.3 * both.step_seconds, "gathering takes one more forward pass");
    assert_eq!(cut(8 * GIB, with_a_network(Some("it is plain"))).unwrap().network.len(), 9);
    assert!(cut(3 * GIB, with_a_network(Some("it is plain"))).is_err());
}

#[test]
fn draws_are_keyed_if_the_whole_groups_fit() {
    let mut measured = model(Coupling::Counts);
    measured.train.drawn_bytes = 128 * MIB;
    let keys = |budget| plan(&Request { micro_batch: Some(1), ..request(16, budget) }, &measured).unwrap().keys_draws;
    assert_eq!([8 * GIB, 3 * GIB].map(keys), [true, false]);
}

#[test]
fn a_stored_method_gives_its_plan_again() {
    let (request, measured) = (request(16, 3000 * MIB), model(Coupling::BatchNorm));
    let chosen = plan(&request, &measured).unwrap();
    assert_eq!(plan_by(&request, &measured, &chosen.method()), Some(chosen));
    let released = r#"{"group": 16, "micro_batch": 2, "recomputed": ["3"], "paged": true}"#;
    let kept = plan_by(&request, &measured, &serde_json::from_str(released).unwrap()).unwrap();
    assert_eq!((kept.strategy, kept.micro_batch, kept.recomputed), (Strategy::Page, 2, vec!["3".to_owned()]));
}

struct Idle;

impl Executor for Idle {
    fn usage(&mut self) -> Result<u64> {
        Ok(GIB)
    }
    fn free_caches(&mut self) -> Result<()> {
        Ok(())
    }
    fn adopt(&mut self, _: &Plan) -> Result<()> {
        Ok(())
    }
}

/// The plans that are tried while every step fails for this cause, and the final error.
fn attempts(cause: &str) -> (Vec<Plan>, String) {
    let mut active = ActivePlan::new(request(16, 20 * GIB), model(Coupling::BatchNorm), None).unwrap();
    let mut plans = Vec::new();
    let fail = |_: &mut Idle, plan: &Plan| -> Result<()> {
        plans.push(plan.clone());
        Err(Error::OutOfMemory(cause.into()))
    };
    let error = active.run(&mut Idle, Phase::Train, fail, drop).unwrap_err();
    (plans, error.to_string())
}

#[test]
fn repeated_failures_lower_the_peak_until_nothing_is_left() {
    let (plans, error) = attempts("out of memory");
    let peaks: Vec<_> = plans.iter().map(|plan| plan.peak_bytes).collect();
    assert_eq!(peaks[0], peaks[1], "the first failure only frees caches");
    assert!(peaks[1..].is_sorted_by(|earlier, later| earlier > later) && peaks.len() < 20, "{peaks:?}");
    assert!(plans[plans.len() - 1].micro_batch == 1 && error.contains("smallest plan"), "{error}");
}

#[test]
fn an_error_that_may_not_be_about_memory_is_tried_only_a_few_times() {
    let (plans, error) = attempts("GET was unable to find an engine to execute this computation");
    assert!(plans.len() == 4 && error.starts_with("GET was unable") && error.contains("did not help"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn a_plan_fits_and_a_refusal_names_a_budget_that_does(
        (batch, group) in (1..70_usize).prop_flat_map(|batch| (Just(batch), 1..=batch)),
        budget in 512 * MIB..40 * GIB,
        coupling in prop::sample::select(vec![Coupling::Counts, Coupling::BatchNorm, Coupling::Unknown(String::new())]),
    ) {
        let (request, measured) = (Request { group, ..request(batch, budget) }, model(coupling.clone()));
        let smallest = request.smallest_budget(&measured);
        prop_assert_eq!(plan(&request, &measured).is_ok(), budget >= smallest);
        let request = Request { budget: budget.max(smallest), ..request };
        let chosen = plan(&request, &measured).unwrap();
        prop_assert!(chosen.peak_bytes <= request.budget);
        prop_assert!(chosen.micro_batch == group || chosen.sync_batch_norm || coupling == Coupling::Counts);
        prop_assert!(chosen.step_seconds <= HANDICAP.powi(2) * rough_plan(&request, &measured).unwrap().step_seconds);
    }
}
