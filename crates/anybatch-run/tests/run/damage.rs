//! Run folders that were damaged, and saves that fail.

use std::fs;
use std::sync::{Arc, Mutex};

use anybatch_core::{Error, Result};
use anybatch_run::{EvalJob, Placement, Scoring, TrainedModel};
use tempfile::TempDir;

use crate::fake::{Fake, Log, Outcome, best_and_last, train, train_in, train_with, write_data};

#[test]
fn damaged_metrics_lose_only_their_damaged_rows() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Damage, &[u64]); 4] = [
        (|rows| rows.truncate(rows.len() - 9), &[1, 2, 2, 4, 4, 5, 6, 6]),
        (|rows| rows.truncate(9), &[4, 4, 5, 6, 6]),
        (|rows| rows.iter_mut().rev().take(9).for_each(|byte| *byte = 0), &[1, 2, 2, 4, 4, 5, 6, 6]),
        (|rows| rows[..9].fill(0xff), &[2, 2, 3, 4, 4, 5, 6, 6]),
    ];
    for (damage, wanted) in damages {
        let (_, _, folder) = train(&[Outcome::Fine, Outcome::Fine, Outcome::Interrupt], "fp32");
        let file = folder.path().join("run/metrics.jsonl");
        let mut rows = fs::read(&file).unwrap();
        damage(&mut rows);
        fs::write(&file, rows).unwrap();
        let (outcome, log) = train_in(&folder, &[], "fp32", true);
        outcome.unwrap();
        let step = |line: &str| line.parse::<serde_json::Value>().unwrap()["step"].as_u64().unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap().lines().map(step).collect::<Vec<_>>(), wanted);
        assert!(log.warnings.iter().any(|warning| warning.contains("metrics.jsonl")), "{:?}", log.warnings);
    }
}

#[test]
fn a_save_that_fails_after_a_failed_evaluation_is_reported() {
    let (outcome, log, _) = train(&[Outcome::Fine, Outcome::DiskFails], "fp32");
    assert!(outcome.unwrap_err().to_string().contains("cannot read an image"));
    assert!(log.warnings.iter().any(|each| each.contains("step 2 was not saved: the disk is gone")));
}

#[test]
fn a_save_that_fails_after_an_interrupt_says_what_is_lost() {
    let folder = TempDir::new().unwrap();
    write_data(&folder.path().join("data")).unwrap();
    let (outcome, _) = train_with(&folder, &[Outcome::DiskFails, Outcome::Interrupt], &[], "never", false);
    let Err(Error::Failed(message)) = outcome else { panic!("{outcome:?}") };
    assert!(message.contains("step 2 was not saved") && message.contains("no checkpoint"), "{message}");
}

fn evaluate(folder: &TempDir) -> Result<()> {
    let (run, placement) = (folder.path().join("run"), Placement::default());
    let job = EvalJob {
        model: TrainedModel { run, ..TrainedModel::default() },
        data: None,
        split: "val".into(),
        scoring: Scoring::default(),
        placement,
    };
    let fake = Fake(Arc::new(Mutex::new(Log { largest_prediction: 6, ..Log::default() })));
    anybatch_run::evaluate_run(&job, &fake, &fake).map(drop)
}

/// Runs the command that ends the refusal.
fn follow_remedy(folder: &TempDir) {
    let refusal = evaluate(folder).unwrap_err().to_string();
    assert!(refusal.contains("best.safetensors is damaged"), "{refusal}");
    let command = refusal.lines().last().unwrap();
    assert!(std::process::Command::new("sh").args(["-c", command]).status().unwrap().success(), "{refusal}");
    evaluate(folder).unwrap();
}

#[test]
fn damaged_best_weights_come_with_a_command_that_helps() {
    let (_, _, folder) = train(&[], "fp32");
    let best = folder.path().join("run/best.safetensors");
    let whole = fs::read(&best).unwrap();
    for length in [0, 20, whole.len() - 1] {
        fs::remove_file(&best).and_then(|()| fs::write(&best, &whole[..length])).unwrap();
        follow_remedy(&folder);
        assert_eq!(best_and_last(&folder), [4, 6]);
    }

    // Written in place, the damage is also in the checkpoints' links, which a resume must not bring back.
    let (_, _, folder) = train(&[], "fp32");
    let best = folder.path().join("run/best.safetensors");
    fs::write(&best, "").unwrap();
    follow_remedy(&folder);
    train_in(&folder, &[], "fp32", true).0.unwrap();
    assert!(!best.exists());
}
