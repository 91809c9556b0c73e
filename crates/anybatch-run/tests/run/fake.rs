//! A backend that follows a script, and runs over it.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use anybatch_core::{Error, MIB, Result};
use anybatch_memory::pager::{Backing, Limits};
use anybatch_memory::{Coupling, Executor, Phase, Plan, Profile, example};
use anybatch_metrics::Detection;
use anybatch_recipe::{Choices, ModelCode, Rates, Recipe};
use anybatch_run::{
    Backend, Budget, Collectives, DeviceInfo, DeviceMemory, Event, Export, Exported, Gradient, Images, Job, Link,
    Loaded, Model, Observer, Placement, Prediction, Runtime, TorchBuild, Worker,
};
use tempfile::TempDir;

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Fine,
    Overflow,
    NoMemory,
    GpuFault,
    /// Fine, but Ctrl-C comes meanwhile.
    Interrupt,
    /// Fine, but from then on no checkpoint can be saved and no image can be evaluated.
    DiskFails,
}

#[derive(Default)]
pub(crate) struct Log {
    /// What the coming gradients do. After these, all are fine.
    pub script: VecDeque<Outcome>,
    /// Each attempt's seeds, loss scale and micro-batch.
    pub attempts: Vec<(Vec<u64>, f64, usize)>,
    pub micro_batch: usize,
    pub updates: usize,
    pub is_interrupted: bool,
    pub has_disk_failed: bool,
    /// Only the weights after this many updates find anything.
    pub best_at: usize,
    /// A larger evaluation batch runs out of memory.
    pub largest_prediction: usize,
    pub warnings: Vec<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Fake(pub Arc<Mutex<Log>>);

impl Observer for Fake {
    fn on(&self, event: Event<'_>) {
        if let Event::Warning(warning) = event {
            self.0.lock().unwrap().warnings.push(warning.into());
        }
    }
}

impl ModelCode for Fake {
    fn describe_model(&self, _: &str) -> Result<String> {
        unreachable!("the models are built in")
    }

    fn describe_source(&self, _: &str, _: &str, _: Option<&str>) -> Result<String> {
        unreachable!("the models are built in")
    }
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
    fn export(&self, _: &Recipe, export: &Export) -> Result<Exported> {
        let model = export.size.or(export.trained_size).map_or("no size".into(), |size| size.to_string()).into();
        let config = (export.format == "detectron2").then(|| "VERSION: 2".into());
        Ok(Exported { model, config, ..Exported::default() })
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

impl Executor for Fake {
    fn usage(&mut self) -> Result<u64> {
        Ok(100 * MIB)
    }
    fn free_caches(&mut self) -> Result<()> {
        Ok(())
    }
    fn adopt(&mut self, plan: &Plan) -> Result<()> {
        self.0.lock().unwrap().micro_batch = plan.micro_batch;
        Ok(())
    }
}

impl DeviceMemory for Fake {
    fn peak(&mut self) -> Result<u64> {
        Ok(0)
    }
    fn bus_seconds_per_byte(&mut self) -> Result<f64> {
        Ok(1e-9)
    }
    fn profile(&mut self, _: Arc<Images>, phase: Phase, _: Limits) -> Result<Profile> {
        Ok(example::chain(10, if phase == Phase::Train { 12 * MIB } else { MIB / 4 }, Coupling::Counts))
    }
    fn time(&mut self, images: Arc<Images>, _: &Plan) -> Result<f64> {
        Ok(images.sizes.len() as f64)
    }
}

impl Model for Fake {
    fn loaded(&self) -> Result<Loaded> {
        Ok(Loaded::default())
    }
    fn differentiate(&mut self, images: Arc<Images>, loss_scale: f64) -> Result<Gradient> {
        let log = &mut *self.0.lock().unwrap();
        log.attempts.push((images.seeds.clone(), loss_scale, log.micro_batch));
        match log.script.pop_front().unwrap_or(Outcome::Fine) {
            Outcome::NoMemory => Err(Error::OutOfMemory("scripted".into())),
            Outcome::GpuFault => Err(Error::DeviceFault("CUDA error: unknown error".into())),
            outcome => {
                log.is_interrupted |= matches!(outcome, Outcome::Interrupt);
                log.has_disk_failed |= matches!(outcome, Outcome::DiskFails);
                Ok(Gradient {
                    terms: vec![("box_loss".into(), 1.0)],
                    finite: !matches!(outcome, Outcome::Overflow),
                    warnings: Vec::new(),
                })
            }
        }
    }
    fn update(&mut self, _: Rates) -> Result<()> {
        self.0.lock().unwrap().updates += 1;
        Ok(())
    }
    fn transform(&mut self, _: Arc<Images>) -> Result<Images> {
        unreachable!("no test has a transform")
    }

    fn predict(&mut self, images: Arc<Images>) -> Result<Vec<Prediction>> {
        let log = self.0.lock().unwrap();
        if log.has_disk_failed {
            return Err(Error::Failed("cannot read an image".into()));
        } else if images.sizes.len() > log.largest_prediction {
            return Err(Error::OutOfMemory("scripted".into()));
        }
        let found =
            (log.updates == log.best_at).then_some(Detection { xyxy: [16.0, 16.0, 48.0, 48.0], score: 1.0, class: 0 });
        Ok(vec![Prediction { detections: found.into_iter().collect(), ..Prediction::default() }; images.sizes.len()])
    }
    fn save(&mut self, path: &Path) -> Result<()> {
        let updates = self.0.lock().unwrap().updates as u8;
        let header = br#"{"updates":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}"#;
        let safetensors = [&(header.len() as u64).to_le_bytes()[..], header, &[updates]].concat();
        fs::write(path, safetensors).map_err(|error| Error::Failed(error.to_string()))
    }
    fn save_state(&mut self, folder: &Path) -> Result<()> {
        let log = self.0.lock().unwrap();
        if log.has_disk_failed {
            return Err(Error::Failed("the disk is gone".into()));
        }
        fs::write(folder.join("updates"), log.updates.to_string()).map_err(|error| Error::Failed(error.to_string()))
    }
    fn load_state(&mut self, folder: &Path) -> Result<()> {
        let updates = fs::read_to_string(folder.join("updates")).unwrap().parse();
        self.0.lock().unwrap().updates = updates.map_err(|_| Error::Refused("damaged".into()))?;
        Ok(())
    }
}

impl Collectives for Fake {
    fn all_gather(&mut self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message])
    }
    fn broadcast_state(&mut self) -> Result<()> {
        Ok(())
    }
    fn measure_link(&mut self) -> Result<Link> {
        unreachable!("there is one device")
    }
    fn divide(&mut self, _: &[usize]) -> Result<()> {
        unreachable!("there is one device")
    }
}

/// The updates that the best and the last weights of the folder `run` have had.
pub(crate) fn best_and_last(folder: &TempDir) -> [u8; 2] {
    ["run/best.safetensors", "run/last.safetensors"]
        .map(|name| fs::read(folder.path().join(name)).unwrap().pop().unwrap())
}

/// Six images a split, each with one object in its middle.
pub(crate) fn write_data(root: &Path) -> io::Result<()> {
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
pub(crate) fn train(script: &[Outcome], precision: &str) -> (Result<()>, Log, TempDir) {
    let folder = TempDir::new().unwrap();
    write_data(&folder.path().join("data")).unwrap();
    let (outcome, log) = train_in(&folder, script, precision, false);
    (outcome, log, folder)
}

pub(crate) fn train_in(folder: &TempDir, script: &[Outcome], precision: &str, resume: bool) -> (Result<()>, Log) {
    train_with(folder, script, &[&format!("precision={precision}")], "2step", resume)
}

pub(crate) fn train_with(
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
    let job = Job { data, choices, placement, out, eval_every, checkpoint_every, resume, trusts_code: false };
    let log = Log { script: script.iter().copied().collect(), best_at: 4, largest_prediction: 2, ..Log::default() };
    let fake = Fake(Arc::new(Mutex::new(log)));
    let outcome = anybatch_run::train(&job, &fake, &fake).map(drop);
    (outcome, std::mem::take(&mut fake.0.lock().unwrap()))
}
