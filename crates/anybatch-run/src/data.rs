//! A dataset, made ready for a run.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anybatch_dataset::{Dataset, Finding, Object, Refusal, Role, Sample, Split, summarise};
use rand::rngs::ChaCha8Rng;
use rand::{Rng, SeedableRng};

use crate::{Error, Event, Observer, Result, Runtime};

/// Keeps the hold-out's draws apart from every other use of the seed.
const HOLD_OUT_STREAM: u64 = 0x686f_6c64;

pub(crate) struct Data {
    pub(crate) path: PathBuf,
    pub(crate) classes: Vec<String>,
    pub(crate) train: Arc<Split>,
    pub(crate) val: Arc<Split>,
    pub(crate) test: Arc<Split>,
    pub(crate) folders: Vec<PathBuf>,
    format: String,
}

impl Data {
    pub(crate) fn open(path: &Path, observer: &dyn Observer) -> Result<Self> {
        let Dataset { format, classes, train, val, test, folders, warnings } =
            anybatch_dataset::open(path).map_err(|refusal| Error::Refused(refusal.to_string()))?;
        for warning in summarise(&warnings) {
            observer.on(Event::Warning(&warning));
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let (train, val, test) = (train.into(), val.into(), test.into());
        Ok(Self { path, classes, train, val, test, folders, format: format.to_string() })
    }

    /// Without a validation split, moves a tenth of the training images into one. Returns how many.
    pub(crate) fn hold_out(&mut self, seed: u64) -> usize {
        if !self.val.is_empty() || self.train.len() < 2 {
            return 0;
        }
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(HOLD_OUT_STREAM);
        let mut lots: Vec<(u64, usize)> = (0..self.train.len()).map(|index| (random.next_u64(), index)).collect();
        lots.sort_unstable();
        let (val, train) = lots.split_at_mut(self.train.len().div_ceil(10));
        let [val, train] = [val, train].map(|lots| {
            lots.sort_unstable_by_key(|&(_, index)| index);
            Arc::new(lots.iter().map(|&(_, index)| self.train.sample(index)).collect::<Split>())
        });
        (self.val, self.train) = (val, train);
        self.val.len()
    }

    pub(crate) fn describe(&self) -> String {
        let Self { format, classes, train, val, .. } = self;
        let set_aside = train.objects().iter().filter(|object| object.role != Role::Ordinary).count();
        let objects = match (train.objects().len() - set_aside, set_aside) {
            (objects, 0) => format!("{objects} objects"),
            (objects, _) => format!("{objects} objects; {set_aside} more are crowds or difficult, and not trained on"),
        };
        format!("{format}, {} classes; train {} images ({objects}), val {}", classes.len(), train.len(), val.len())
    }

    /// `split` with its classes numbered as in `classes`.
    pub(crate) fn renumbered(&self, split: &Split, classes: &[String]) -> Result<Split> {
        let numbers: Vec<_> = self.classes.iter().map(|name| classes.iter().position(|known| known == name)).collect();
        let mut renumbered = Split::default();
        for sample in split.samples() {
            let objects = sample.objects.iter().map(|object| match numbers[object.class as usize] {
                _ if self.classes == classes => Ok(*object),
                Some(class) => Ok(Object { class: class as u32, ..*object }),
                None => Err(Error::Refused(format!(
                    "{} shows a `{}`, and the run knows only {}; evaluate on data with the run's classes",
                    sample.path.display(),
                    self.classes[object.class as usize],
                    classes.join(", ")
                ))),
            });
            renumbered.push(Sample { objects: &objects.collect::<Result<Vec<_>>>()?, ..sample });
        }
        Ok(renumbered)
    }
}

/// Decodes every image, so that a damaged one is found now and not hours in.
pub(crate) fn verify(splits: &[&Split], threads: usize, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<()> {
    let total = splits.iter().map(|split| split.len()).sum();
    let (mut earlier, mut findings) = (0, Vec::new());
    for split in splits {
        let interrupt = Mutex::new(Ok(()));
        let errors = anybatch_loader::verify(split, threads, &|done| {
            observer.on(Event::Progress { task: "checking", done: earlier + done, total });
            let mut interrupt = interrupt.lock().expect("only this thread locks it");
            *interrupt = runtime.check_interrupt();
            if interrupt.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        interrupt.into_inner().expect("only this thread locked it")?;
        let remedy = "replace the image, or remove it and its labels";
        findings.extend(errors.into_iter().map(|error| Finding::error("bad-image", error.path, error.reason, remedy)));
        earlier += split.len();
    }
    observer.on(Event::Progress { task: "checking", done: total, total });
    if findings.is_empty() { Ok(()) } else { Err(Error::Refused(Refusal { findings }.to_string())) }
}
