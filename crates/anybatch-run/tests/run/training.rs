//! The loop, its checkpoints and its recovery.

use std::fs;

use anybatch_core::{Error, Result};
use tempfile::TempDir;

use crate::fake::{Log, Outcome, best_and_last, train, train_in, train_with, write_data};

/// Overflows once, and meets a fault in its last step.
fn broken_run() -> TempDir {
    let script = [[Outcome::Overflow].as_slice(), &[Outcome::Fine; 5], &[Outcome::GpuFault]].concat();
    let (outcome, log, folder) = train(&script, "fp16");
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains("unknown error") && message.contains("--resume --memory 3"), "{message}");
    assert_eq!(log.attempts.len(), script.len());
    folder
}

#[test]
fn a_resumed_run_has_its_batches_scale_rows_and_best_weights() {
    let (_, calm, _) = train(&[Outcome::Overflow], "fp16");
    for (damaged, steps_left) in [(false, 2), (true, 4)] {
        let folder = broken_run();
        if damaged {
            fs::write(folder.path().join("run/checkpoints/step-4/updates"), "?").unwrap();
        }
        let (outcome, log) = train_in(&folder, &[], "fp16", true);
        outcome.unwrap();
        assert_eq!(log.attempts, calm.attempts[calm.attempts.len() - steps_left..]);
        let read = |name| fs::read_to_string(folder.path().join("run").join(name)).unwrap();
        assert_eq!(best_and_last(&folder), [4, 6]);
        assert_eq!(read("metrics.jsonl").lines().count(), 9);
        assert_eq!(fs::read_dir(folder.path().join("run/checkpoints")).unwrap().count(), 2);
    }
}

#[test]
fn resuming_is_refused_unless_it_is_asked_for_and_nothing_has_changed() {
    let folder = broken_run();
    let refusal = |precision, resume| train_in(&folder, &[], precision, resume).0.unwrap_err().to_string();
    assert!(refusal("fp16", false).contains("never overwritten"));
    assert!(refusal("fp32", true).contains(r#"its precision is "fp16", not "fp32""#));
    let (_, _, finished) = train(&[], "fp32");
    let checkpoints = finished.path().join("run/checkpoints");
    fs::remove_dir_all(&checkpoints).and_then(|()| fs::create_dir(&checkpoints)).unwrap();
    assert!(train_in(&finished, &[], "fp32", true).0.unwrap_err().to_string().contains("keeps no checkpoints"));
    let other_process = fs::File::open(folder.path().join("run/metrics.jsonl")).unwrap();
    other_process.lock().unwrap();
    assert!(refusal("fp16", true).contains("another process"));
    fs::write(folder.path().join("data/labels/train/0.txt"), "0 0.5 0.5 0.4 0.5").unwrap();
    assert!(refusal("fp16", true).contains("training images or labels have changed"));
}

#[test]
fn the_best_weights_are_kept_and_evaluation_shrinks_to_fit() {
    let (outcome, log, folder) = train(&[], "fp32");
    outcome.unwrap();
    assert!(log.attempts.iter().all(|(seeds, ..)| seeds.len() == 4));
    let read = |name| fs::read_to_string(folder.path().join("run").join(name)).unwrap();
    assert_eq!(best_and_last(&folder), [4, 6]);
    let rows: Vec<serde_json::Value> = read("metrics.jsonl").lines().map(|line| line.parse().unwrap()).collect();
    let recalls: Vec<_> = rows.iter().filter_map(|row| row["eval"]["box_ar100"].as_f64()).collect();
    assert_eq!((rows.len(), recalls), (9, vec![0.0, 1.0, 0.0]));
}

#[test]
fn a_shortage_repeats_the_batch_and_then_cuts_it() {
    let (calm, (outcome, log, _)) =
        (train(&[], "fp32").1, train(&[Outcome::Fine, Outcome::NoMemory, Outcome::NoMemory], "fp32"));
    outcome.unwrap();
    let wanted = [(0, 4), (1, 4), (1, 4), (1, 2), (2, 2), (3, 2), (4, 2), (5, 2)];
    assert_eq!(log.attempts, wanted.map(|(step, micro_batch)| (calm.attempts[step].0.clone(), 1.0, micro_batch)));
    assert_eq!(log.updates, 6);
}

#[test]
fn a_shortage_that_no_plan_cures_ends_the_run() {
    let (outcome, log, _) = train(&[Outcome::NoMemory; 99], "fp32");
    assert!(matches!(outcome, Err(Error::Failed(message)) if message.contains("even with the smallest plan")));
    assert_eq!(log.updates, 0);
}

#[test]
fn an_overflow_is_redone_at_a_lower_scale_in_fp16_and_is_an_error_otherwise() {
    let (outcome, log, _) = train(&[Outcome::Overflow], "fp16");
    outcome.unwrap();
    assert_eq!((&log.attempts[1].0, log.attempts[1].1, log.updates), (&log.attempts[0].0, 32_768.0, 6));
    assert!(train(&[Outcome::Overflow], "fp32").0.unwrap_err().to_string().contains("at step 1"));
}

/// Its score rises at the second evaluation, after step 4, and never again.
fn patient_run(folder: &TempDir, script: &[Outcome], checkpoint_every: &str) -> (Result<()>, Log) {
    write_data(&folder.path().join("data")).unwrap();
    train_with(folder, script, &["epochs=20", "patience=3"], checkpoint_every, true)
}

#[test]
fn patience_ends_a_run_for_good() {
    let folder = TempDir::new().unwrap();
    for steps in [10, 0] {
        let (outcome, log) = patient_run(&folder, &[], "60min");
        outcome.unwrap();
        assert_eq!(log.attempts.len(), steps);
        assert_eq!(best_and_last(&folder), [4, 10]);
    }
}

#[test]
fn patience_that_was_spent_stays_spent_on_resume() {
    let folder = TempDir::new().unwrap();
    patient_run(&folder, &[[Outcome::Fine; 8].as_slice(), &[Outcome::GpuFault]].concat(), "2step").0.unwrap_err();
    let (outcome, log) = patient_run(&folder, &[], "2step");
    outcome.unwrap();
    assert_eq!((log.attempts.len(), log.updates), (2, 10));
}

#[test]
fn an_equal_score_is_not_a_better_one() {
    let folder = TempDir::new().unwrap();
    write_data(&folder.path().join("data")).unwrap();
    // In epochs of three steps, the weights of step 4 are never scored.
    let (outcome, log) = train_with(&folder, &[], &["batch=2", "epochs=20", "patience=2"], "never", false);
    outcome.unwrap();
    assert_eq!(log.updates, 9);
}

#[test]
fn an_interrupted_run_loses_no_step_and_makes_up_for_its_evaluation() {
    for done in 1..=6 {
        let folder = TempDir::new().unwrap();
        write_data(&folder.path().join("data")).unwrap();
        let script = [vec![Outcome::Fine; done - 1], vec![Outcome::Interrupt]].concat();
        assert!(matches!(train_with(&folder, &script, &[], "never", false).0, Err(Error::Interrupted)));
        let (outcome, log) = train_with(&folder, &[], &[], "never", true);
        outcome.unwrap();
        let read = |name| fs::read_to_string(folder.path().join("run").join(name)).unwrap();
        assert_eq!((log.attempts.len(), read("metrics.jsonl").lines().count()), (6 - done, 9));
        assert_eq!(best_and_last(&folder), [4, 6]);
    }
}

#[test]
fn a_run_can_be_made_longer_but_not_shorter() {
    let (_, _, folder) = train(&[], "fp32");
    let resume = |epochs| train_with(&folder, &[], &["precision=fp32", epochs], "2step", true);
    let (outcome, log) = resume("epochs=5");
    outcome.unwrap();
    assert_eq!((log.attempts.len(), log.updates), (4, 10));
    assert!(resume("epochs=4").0.unwrap_err().to_string().contains("its epochs is 5, not 4"));
}

#[test]
fn a_resumed_run_keeps_the_plan_that_it_had_replanned_to() {
    let script = [Outcome::NoMemory, Outcome::NoMemory, Outcome::Interrupt];
    let (_, _, folder) = train(&script, "fp32");
    let (outcome, log) = train_in(&folder, &[], "fp32", true);
    outcome.unwrap();
    assert_eq!(log.attempts.iter().map(|attempt| attempt.2).collect::<Vec<_>>(), [2; 5]);
}

#[test]
fn a_checkpoint_that_loads_but_has_changed_is_passed_over() {
    let folder = broken_run();
    fs::write(folder.path().join("run/checkpoints/step-4/updates"), "5").unwrap();
    let (outcome, log) = train_in(&folder, &[], "fp16", true);
    outcome.unwrap();
    assert_eq!((log.attempts.len(), log.updates), (4, 6));
}

#[test]
fn a_run_that_was_killed_while_writing_its_recipe_starts_again() {
    let folder = TempDir::new().unwrap();
    write_data(&folder.path().join("data")).unwrap();
    fs::create_dir(folder.path().join("run")).unwrap();
    fs::write(folder.path().join("run/recipe.toml.partial-x"), "format_v").unwrap();
    let (outcome, log) = train_in(&folder, &[], "fp32", true);
    outcome.unwrap();
    assert_eq!(log.updates, 6);
}

#[test]
fn a_run_that_fails_in_its_last_evaluation_before_any_checkpoint_starts_again() {
    let folder = TempDir::new().unwrap();
    write_data(&folder.path().join("data")).unwrap();
    let script = [[Outcome::Fine; 5].as_slice(), &[Outcome::GpuFault]].concat();
    train_with(&folder, &script, &[], "60min", false).0.unwrap_err();
    let rows = folder.path().join("run/metrics.jsonl");
    fs::write(&rows, fs::read_to_string(&rows).unwrap() + "{\"step\":6,\"loss\":1}\n").unwrap();
    let (outcome, log) = train_with(&folder, &[], &[], "60min", true);
    outcome.unwrap();
    assert_eq!(log.attempts.len(), 6);
}

#[test]
fn the_best_weights_go_back_with_the_checkpoint() {
    let folder = broken_run();
    let best = folder.path().join("run/best.safetensors");
    fs::remove_file(&best).and_then(|()| fs::write(&best, "of a step that is done again")).unwrap();
    train_in(&folder, &[], "fp16", true).0.unwrap();
    assert_eq!(best_and_last(&folder), [4, 6]);
}

#[test]
fn a_run_resumes_without_the_weights_that_it_began_from_and_with_more_patience() {
    let folder = TempDir::new().unwrap();
    let first = folder.path().canonicalize().unwrap().join("first.pt");
    write_data(&folder.path().join("data")).and_then(|()| fs::write(&first, "")).unwrap();
    let weights = format!("weights={}", first.display());
    let resume = |patience| train_with(&folder, &[], &[&weights, "epochs=20", patience], "60min", true);
    assert_eq!(resume("patience=1").1.updates, 6);
    fs::remove_file(first).unwrap();
    assert_eq!(resume("patience=3").1.updates, 10);
}
