//! The default precision, on GPUs that differ.

use std::sync::{Arc, Mutex};

use anybatch_core::MIB;
use anybatch_recipe::{Choices, Precision, Recipe};
use anybatch_run::{Budget, GpuModel, Job, Placement};
use tempfile::TempDir;

use crate::fake::{Fake, Log, write_data};

const SOUND: &str = "NVIDIA GeForce RTX 2060";
const UNRELIABLE: &str = "NVIDIA GeForce GTX 1650";

/// Starts or resumes the folder's run, and returns its precision.
fn train_on(folder: &TempDir, name: &str, settings: &[&str]) -> Precision {
    let (data, run) = (folder.path().join("data"), folder.path().join("run"));
    write_data(&data).unwrap();
    let mut choices = Choices::default();
    for setting in ["model=yolov8n", "weights=none", "imgsz=64", "batch=4", "epochs=1"].iter().chain(settings) {
        choices.assign(setting).unwrap();
    }
    let gpus = vec![GpuModel { name: name.into(), compute_capability: Some((7, 5)) }];
    let placement = Placement { gpus, memory: Budget::Bytes(4096 * MIB), ..Placement::default() };
    let [eval_every, checkpoint_every] = ["never", "1ep"].map(|interval| interval.parse().unwrap());
    let job = Job {
        data,
        choices,
        placement,
        out: Some(run.clone()),
        eval_every,
        checkpoint_every,
        resume: true,
        trusts_code: false,
    };
    let fake = Fake(Arc::new(Mutex::new(Log { largest_prediction: 8, ..Log::default() })));
    anybatch_run::train(&job, &fake, &fake).unwrap();
    Recipe::read(&run.join("recipe.toml")).unwrap().precision
}

#[test]
fn a_run_keeps_the_default_of_the_gpu_that_it_began_on() {
    for (first, second, precision) in [(SOUND, UNRELIABLE, Precision::Fp16), (UNRELIABLE, SOUND, Precision::Fp32)] {
        let folder = TempDir::new().unwrap();
        assert_eq!(train_on(&folder, first, &[]), precision);
        assert_eq!(train_on(&folder, second, &[]), precision);
    }
}

#[test]
fn a_chosen_precision_stands() {
    assert_eq!(train_on(&TempDir::new().unwrap(), UNRELIABLE, &["precision=fp16"]), Precision::Fp16);
}
