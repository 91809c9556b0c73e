use proptest::prelude::{Just, Strategy as _, prop, prop_assert, prop_assert_eq, proptest};

use super::*;
use crate::{ActivePlan, Call, PagingCosts, Profile};

const GIB: u64 = 1024 * MIB;

/// A gibibyte and a second an image, in ten equal blocks, beside a gibibyte of fixed memory.
fn model(coupling: Coupling) -> Measurements {
    let block = |index: u64| Call {
        module: index.to_string(),
        depth: 1,
        repeatable: true,
        held: 80 * MIB,
        live_after: (index + 1) * 95 * MIB,
        seconds: 0.03,
    };
    let train = Profile {
        peak: GIB,
        working: 100 * MIB,
        surge: 50 * MIB,
        seconds: 1.0,
        overhead_seconds: 0.05,
        coupling,
        blocks: (0..10).map(block).collect(),
        ..Profile::default()
    };
    let evaluate = Profile { peak: 120 * MIB, ..Profile::default() };
    let costs = PagingCosts { bus: 0.0, cached_file: Some(1e-9), disk: Some(4e-9) };
    Measurements { fixed: GIB, train, evaluate, costs, extrapolated: false }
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
    }
}

#[test]
fn the_strategy_follows_the_out_of_memory() {
    let chosen = |coupling, gibibytes| plan(&request(16, gibibytes * GIB), &model(coupling)).unwrap();
    assert_eq!(chosen(Coupling::BatchNorm, 20).strategy, Strategy::Whole);
    let split = chosen(Coupling::Counts, 6);
    assert_eq!((split.strategy, split.micro_batch, split.meets), (Strategy::Split, 4, false));
    let recomputed = chosen(Coupling::BatchNorm, 12);
    assert_eq!(
        (recomputed.strategy, recomputed.micro_batch, recomputed.recomputed.len()),
        (Strategy::Recompute, 16, 5)
    );
    let paged = chosen(Coupling::BatchNorm, 2);
    assert_eq!((paged.strategy, paged.meets, paged.whole_peak_bytes), (Strategy::Page, true, 17 * GIB));
    assert!(paged.filed_bytes > GIB && paged.slowdown() > 1.3);
}

#[test]
fn a_fast_bus_and_a_large_host_make_paging_cheaper_than_recomputing() {
    let mut measured = model(Coupling::BatchNorm);
    measured.costs.bus = 1e-10;
    let backing = Backing { host: Some(64 * GIB), folder: "pages".into() };
    let plan = plan(&Request { backing, ..request(16, 8 * GIB) }, &measured).unwrap();
    assert_eq!((plan.strategy, plan.recomputed.len(), plan.filed_bytes), (Strategy::Page, 0, 0));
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

#[test]
fn smaller_activations_do_not_shorten_the_launches() {
    let mut measured = model(Coupling::BatchNorm);
    measured.train.launch_seconds = 0.9;
    measured.train = measured.train.scaled(0.5);
    let plan = plan(&request(16, 20 * GIB), &measured).unwrap();
    let (launches, images, overhead) = (0.9, 16.0 * 0.05, 0.05 / 4.0);
    assert_eq!(plan.strategy, Strategy::Whole);
    assert!((plan.step_seconds - (launches + images + overhead)).abs() < 1e-9, "{}", plan.step_seconds);
}

#[test]
fn repeated_failures_lower_the_peak_until_nothing_is_left() {
    let mut active = ActivePlan::new(request(16, 20 * GIB), model(Coupling::BatchNorm), None).unwrap();
    let mut peaks = vec![active.plan().peak_bytes];
    while active.replan(GIB, "injected").is_ok() {
        peaks.push(active.plan().peak_bytes);
    }
    assert_eq!(peaks[0], peaks[1], "the first failure only frees caches");
    assert!(peaks[1..].is_sorted_by(|earlier, later| earlier > later) && peaks.len() < 20, "{peaks:?}");
    assert_eq!(active.plan().micro_batch, 1);
}

proptest! {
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
        prop_assert!(chosen.micro_batch == group || chosen.meets || coupling == Coupling::Counts);
        let richer = Request { budget: request.budget + GIB, ..request };
        prop_assert!(plan(&richer, &measured).unwrap().step_seconds <= chosen.step_seconds);
    }
}
