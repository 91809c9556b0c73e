//! The loop, over a backend that follows a script.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use anybatch_memory::pager::{Backing, Limits};
use anybatch_memory::{MIB, Phase, Plan, Profile};
use anybatch_metrics::Detection;
use anybatch_run::recipe::{Choices, Recipe};
use anybatch_run::{
    Backend, Budget, DeviceInfo, Error, Event, Export, Gradient, Images, Job, Link, Observer, Placement, Prediction,
    Rates, Result, Runtime, TorchBuild, Worker,
};
use tempfile::TempDir;

#[derive(Clone, Copy)]
enum Outcome {
    Fine,
    Overflow,
    NoMemory,
    GpuFault,
    /// Fine, but Ctrl-C comes meanwhile.
    Interrupt,
}

#[derive(Default)]
struct Log {
    /// What the coming gradients do. After these, all are fine.
    script: VecDeque<Outcome>,
    /// Each attempt's seeds, loss scale and micro-batch.
    attempts: Vec<(Vec<u64>, f64, usize)>,
    micro_batch: usize,
    updates: usize,
    is_interrupted: bool,
    /// Only the weights after this many updates find anything.
    best_at: usize,
    /// A larger evaluation batch runs out of memory.
    largest_prediction: usize,
}

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<Log>>);

impl Observer for Fake {
    fn on(&self, _: Event<'_>) {}
}

impl Runtime for Fake {
    fn check_interrupt(&self) -> Result<()> {
        Ok(())
    }
    fn defer_interrupts(&self, _: bool) -> Result<()> {
        Ok(())
    }
    fn has_deferred_interrupt(&self) -> Result<bool> {
        Ok(self.0.lock().unwrap().is_interrupted)
    }
    fn stop_deferring_interrupts(&self) {}
    fn open_device(&self, _: &str) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            name: "scripted".into(),
            kind: String::new(),
            integrated: false,
            software: "1".into(),
            capacity: Some(1 << 40),
        })
    }
    fn load(&self, _: &Recipe, _: u64, _: Backing, _: &Worker) -> Result<Box<dyn Backend>> {
        Ok(Box::new(self.clone()))
    }
    fn export(&self, _: &Recipe, _: &Export) -> Result<Vec<PathBuf>> {
        unreachable!("nothing is exported")
    }
    fn torch_build(&self) -> Option<TorchBuild> {
        None
    }
    fn python(&self) -> Result<PathBuf> {
        unreachable!("there is one device")
    }
    fn explain(&self, error: &Error) -> String {
        error.to_string()
    }
}

impl Backend for Fake {
    fn fresh_tensors(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
    fn usage(&mut self) -> Result<u64> {
        Ok(100 * MIB)
    }
    fn peak(&mut self) -> Result<u64> {
        Ok(0)
    }
    fn free_caches(&mut self) -> Result<()> {
        Ok(())
    }
    fn bus_seconds_a_byte(&mut self) -> Result<f64> {
        Ok(1e-9)
    }
    fn probe(&mut self, _: Arc<Images>, phase: Phase, _: Limits) -> Result<Profile> {
        let peak = if phase == Phase::Train { 500 * MIB } else { 10 * MIB };
        Ok(Profile { peak, working: 20 * MIB, surge: 10 * MIB, seconds: 1.0, ..Profile::default() })
    }
    fn adopt(&mut self, plan: &Plan) -> Result<()> {
        self.0.lock().unwrap().micro_batch = plan.micro_batch;
        Ok(())
    }
    fn differentiate(&mut self, images: Arc<Images>, loss_scale: f64) -> Result<Gradient> {
        let log = &mut *self.0.lock().unwrap();
        log.attempts.push((images.seeds.clone(), loss_scale, log.micro_batch));
        match log.script.pop_front().unwrap_or(Outcome::Fine) {
            Outcome::NoMemory => Err(Error::OutOfMemory("scripted".into())),
            Outcome::GpuFault => Err(Error::Foreign("CUDA error: unknown error".into())),
            outcome => {
                log.is_interrupted |= matches!(outcome, Outcome::Interrupt);
                Ok(Gradient { terms: vec![("box_loss".into(), 1.0)], finite: !matches!(outcome, Outcome::Overflow) })
            }
        }
    }
    fn update(&mut self, _: Rates) -> Result<()> {
        self.0.lock().unwrap().updates += 1;
        Ok(())
    }
    fn predict(&mut self, images: Arc<Images>) -> Result<Vec<Prediction>> {
        let log = self.0.lock().unwrap();
        if images.counts.len() > log.largest_prediction {
            return Err(Error::OutOfMemory("scripted".into()));
        }
        let found =
            (log.updates == log.best_at).then_some(Detection { xyxy: [16.0, 16.0, 48.0, 48.0], score: 1.0, class: 0 });
        Ok(vec![Prediction { detections: found.into_iter().collect(), ..Prediction::default() }; images.counts.len()])
    }
    fn save(&mut self, path: &Path) -> Result<()> {
        fs::write(path, self.0.lock().unwrap().updates.to_string()).map_err(|error| Error::Failed(error.to_string()))
    }
    fn enlarge(&mut self, _: Arc<Images>) -> Result<Vec<Vec<u8>>> {
        unreachable!("the data has no clips")
    }
    fn save_state(&mut self, folder: &Path) -> Result<()> {
        self.save(&folder.join("updates"))
    }
    fn load_state(&mut self, folder: &Path) -> Result<()> {
        let updates = fs::read_to_string(folder.join("updates")).unwrap().parse();
        self.0.lock().unwrap().updates = updates.map_err(|_| Error::Refused("damaged".into()))?;
        Ok(())
    }
    fn exchange(&mut self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message])
    }
    fn follow_leader(&mut self) -> Result<()> {
        Ok(())
    }
    fn measure_link(&mut self) -> Result<Link> {
        unreachable!("there is one device")
    }
    fn divide(&mut self, _: &[usize]) -> Result<()> {
        unreachable!("there is one device")
    }
}

/// Six images a split, each with one object in its middle.
fn write_data(root: &Path) -> io::Result<()> {
    for split in ["train", "val"] {
        let [images, labels] = ["images", "labels"].map(|kind| root.join(kind).join(split));
        fs::create_dir_all(&images).and(fs::create_dir_all(&labels))?;
        for index in 0..6_u8 {
            let image = image::RgbImage::from_pixel(64, 64, [index, split.len() as u8, 0].into());
            image.save(images.join(format!("{index}.png"))).map_err(io::Error::other)?;
            fs::write(labels.join(format!("{index}.txt")), "0 0.5 0.5 0.5 0.5")?;
        }
    }
    fs::write(root.join("data.yaml"), "train: images/train\nval: images/val\nnames: [thing]\n")
}

/// Three epochs of two steps, in the folder `run`.
fn train(script: &[Outcome], precision: &str) -> (Result<()>, Log, TempDir) {
    let folder = TempDir::new().unwrap();
    write_data(&folder.path().join("data")).unwrap();
    let (outcome, log) = train_in(&folder, script, precision, false);
    (outcome, log, folder)
}

fn train_in(folder: &TempDir, script: &[Outcome], precision: &str, resume: bool) -> (Result<()>, Log) {
    train_with(folder, script, &[&format!("precision={precision}")], "2step", resume)
}

fn train_with(
    folder: &TempDir,
    script: &[Outcome],
    settings: &[&str],
    checkpoint_every: &str,
    resume: bool,
) -> (Result<()>, Log) {
    let mut choices = Choices::default();
    for setting in ["weights=none", "imgsz=64", "batch=4", "epochs=3"].iter().chain(settings) {
        choices.assign(setting).unwrap();
    }
    let (data, out) = (folder.path().join("data"), Some(folder.path().join("run")));
    let placement = Placement { memory: Budget::Bytes(4096 * MIB), ..Placement::default() };
    let [eval_every, checkpoint_every] = ["1ep", checkpoint_every].map(|interval| interval.parse().unwrap());
    let job = Job { data, choices, placement, out, eval_every, checkpoint_every, resume };
    let log = Log { script: script.iter().copied().collect(), best_at: 4, largest_prediction: 2, ..Log::default() };
    let fake = Fake(Arc::new(Mutex::new(log)));
    let outcome = anybatch_run::train(&job, &fake, &fake).map(drop);
    (outcome, std::mem::take(&mut fake.0.lock().unwrap()))
}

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
        assert_eq!((read("best.safetensors"), read("last.safetensors")), ("4".into(), "6".into()));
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
    assert!(refusal("fp16", true).contains("training images or boxes have changed"));
}

#[test]
fn the_best_weights_are_kept_and_evaluation_shrinks_to_fit() {
    let (outcome, log, folder) = train(&[], "fp32");
    outcome.unwrap();
    assert!(log.attempts.iter().all(|(seeds, ..)| seeds.len() == 4));
    let read = |name| fs::read_to_string(folder.path().join("run").join(name)).unwrap();
    assert_eq!((read("best.safetensors"), read("last.safetensors")), ("4".into(), "6".into()));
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
        let read = |name| fs::read_to_string(folder.path().join("run").join(name)).unwrap();
        assert_eq!((read("best.safetensors"), read("last.safetensors")), ("4".into(), "10".into()));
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
        assert_eq!((read("best.safetensors"), read("last.safetensors")), ("4".into(), "6".into()));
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
fn a_resumed_run_keeps_the_plan_that_it_had_retreated_to() {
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
    assert_eq!(fs::read_to_string(best).unwrap(), "4");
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
