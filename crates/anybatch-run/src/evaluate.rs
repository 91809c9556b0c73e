//! `anybatch eval`: of a run, or of a file of results.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Dataset, Options, Refusal, Size, counted};
use anybatch_loader::Reuse;
use anybatch_metrics::{COCO_MAX_SCORED, Density, ResultsFile};
use anybatch_recipe::{Recipe, Selection};

use crate::backend::Runtime;
use crate::check::density;
use crate::events::{Event, ObjectScores, Observer, Scores};
use crate::inference::TrainedModel;
use crate::moved;
use crate::placement::{DeviceSetup, Feeding, Placement, Work, WorstCase};
use crate::report::{Journal, files};
use crate::store::{self, RECIPE, resolved};
use crate::tasks::{Evaluation, gallery, task_of};

const REPORT_FLAG: &str = "--report";
/// For an image of a results file whose size nothing gives.
const UNKNOWN_SIZE: Size = Size { width: 640, height: 640 };

/// What both kinds of evaluation take.
#[derive(Clone, Debug, Default)]
pub struct Scoring {
    /// The threshold of the diagnosis, in place of the best one.
    pub conf: Option<f64>,
    /// The detections that are kept of an image, and scored of a class in it.
    pub max_det: Option<usize>,
    pub report: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct EvalJob {
    pub model: TrainedModel,
    /// Other data with the run's classes, in place of its own.
    pub data: Option<PathBuf>,
    pub split: String,
    pub scoring: Scoring,
    pub placement: Placement,
}

pub struct Evaluated {
    pub scores: Scores,
    /// Each class's objects in the training images, if the data is the run's own.
    pub trained_objects: Option<Vec<u64>>,
}

impl Scoring {
    fn apply(&self, recipe: &mut Recipe, observer: &dyn Observer) -> Result<()> {
        if let Some(eval) = &mut recipe.eval {
            if self.conf.is_some_and(|conf| conf < eval.conf) {
                observer.on(Event::Warning(&format!(
                    "the run keeps only scores above {}, so a lower --conf changes nothing",
                    eval.conf
                )));
            }
            self.max_det.inspect(|&most| (eval.max_det, eval.max_scored) = (most, most));
        } else if self.conf.is_some() || self.max_det.is_some() {
            return Err(Error::Refused(format!(
                "{} detects no objects; leave out --conf and --max-det",
                recipe.model_name()
            )));
        }
        Ok(())
    }
}

fn title_of(path: &Path) -> String {
    resolved(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn write_report(path: &Path, html: &str, observer: &dyn Observer) -> Result<()> {
    files::write_page(path, REPORT_FLAG, html)?;
    observer.on(Event::Fact("report", &path.display().to_string()));
    Ok(())
}

pub fn evaluate_run(job: &EvalJob, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Evaluated> {
    let (journal, run) = (Journal::new(observer), &job.model.run);
    let report = job.scoring.report.as_deref();
    report.into_iter().try_for_each(|path| files::check_vacant(path, REPORT_FLAG))?;
    let mut recipe = job.model.recipe(runtime, &journal)?;
    job.scoring.apply(&mut recipe, &journal)?;
    let (path, task) = (job.data.as_ref().unwrap_or(&recipe.data).clone(), recipe.spec.task);
    let mut data = moved::open_for_eval(run, &path, &mut recipe, runtime, &journal)?;
    report.into_iter().try_for_each(|path| store::keep_out_of_dataset(path, REPORT_FLAG, &data.folders))?;
    data.sample(&Selection { balance: false, ..recipe.selection.clone() }, recipe.seed);
    let (name, images) = data.split(&job.split, true)?;
    let described = format!("{} of {name}", counted(images.len(), "image"));
    journal.on(Event::Fact("data", &described));
    task_of(&recipe).check_evaluation(&mut recipe, images, &journal)?;
    if let Some(eval) = recipe.eval {
        density::warn_in_eval(&Density::of(images), eval.max_scored, Some(eval.max_det), &journal);
    }
    let split = Arc::new(data.renumbered(images, &recipe.classes)?);
    let evaluation = Evaluation::new(&recipe, split, &job.placement.worker);

    let worst_case = WorstCase::without_training(&recipe, evaluation.input.canvas, evaluation.input.layers());
    let work = Work { data: images.digest(task.has_masks()).to_string(), ..Work::default() };
    let setup = DeviceSetup::open(&job.placement, work, runtime, &journal)?;
    let host_bytes = |feeding: Feeding, _, _| evaluation.memory_bytes(feeding.threads);
    let mut planned = setup.place(&recipe, worst_case, host_bytes, |_, _, _| Reuse::default())?;
    let mut own = evaluation.run(&mut planned, None, &journal, &|| Ok(false))?;
    let comparisons = std::mem::take(&mut own.comparisons);
    let (scores, _) = evaluation.finish(own, job.scoring.conf, planned.backend.as_mut())?;
    let is_own_data = data.path == recipe.data && data.classes == recipe.classes;
    let trained_objects = is_own_data.then(|| data.sampled.objects_by_class(recipe.classes.len()));

    if let Some(path) = report.filter(|_| job.placement.worker.leads()) {
        let (mut page, weights) = (journal.into_page(), title_of(recipe.weights.as_ref()));
        (page.title, page.ending) = (title_of(run), Some(format!("{weights}, on {described}")));
        page.history = files::history_of(run).unwrap_or_default();
        page.recipe = Recipe::read(&run.join(RECIPE))?.to_toml()?;
        page.diagnosis = evaluation.diagnose(&scores, format!("{weights}, on {described}"), trained_objects.as_deref());
        page.comparisons = (weights, comparisons);
        write_report(path, &page.html(), observer)?;
    }
    Ok(Evaluated { scores, trained_objects })
}

/// Scores COCO results against their ground truth. For a report, the images are looked for as a dataset's are.
pub fn evaluate_files(
    truth: &Path,
    results: &Path,
    masks: bool,
    scoring: &Scoring,
    observer: &dyn Observer,
) -> Result<Evaluated> {
    let (journal, refused) = (Journal::new(observer), |refusal: Refusal| Error::Refused(refusal.to_string()));
    scoring.report.iter().try_for_each(|path| files::check_vacant(path, REPORT_FLAG))?;
    let file = ResultsFile::read(truth, results, masks).map_err(refused)?;
    file.doubts().iter().for_each(|doubt| journal.on(Event::Warning(doubt)));
    let max_scored = scoring.max_det.unwrap_or(COCO_MAX_SCORED);
    density::warn_in_eval(&file.density(), max_scored, None, &journal);
    let (boxes, diagnoser) = file.score_boxes(max_scored).map_err(refused)?;
    let masks = masks.then(|| file.score_masks(max_scored)).transpose().map_err(refused)?;
    let name_of = |image| match file.image(image) {
        own if own.file_name.is_empty() => format!("the image on line {}", own.line),
        own => own.file_name.clone(),
    };
    let scores =
        ObjectScores::new(file.classes().to_vec(), (boxes, masks), diagnoser.finish(scoring.conf, 0.0), name_of);

    if let Some(path) = &scoring.report {
        let dataset = anybatch_dataset::inspect(truth, &Options::default()).dataset;
        // Where the results lie, the user keeps other files than the dataset's.
        let mut folders = dataset.as_ref().map(|own| own.folders.clone()).unwrap_or_default();
        folders.retain(|_| resolved(path).parent() != resolved(results).parent());
        store::keep_out_of_dataset(path, REPORT_FLAG, &folders)?;
        let mut samples = HashMap::<_, Vec<_>>::new();
        for sample in dataset.iter().flat_map(Dataset::splits).flat_map(|(_, split)| split.samples()) {
            samples.entry(sample.path.file_name()).or_default().push(sample);
        }
        let pictures = gallery(&scores, |image| {
            let own = file.image(image);
            let namesakes = samples.get(&Path::new(&own.file_name).file_name()).map_or(&[][..], Vec::as_slice);
            let sample = namesakes.iter().find(|sample| namesakes.len() == 1 || sample.path.ends_with(&own.file_name));
            (sample.map(|sample| sample.size).or(own.size).unwrap_or(UNKNOWN_SIZE), sample.copied())
        });
        let mut page = journal.into_page();
        page.warnings.append(&mut page.data_findings);
        page.facts =
            [("truth", truth), ("results", results)].map(|(name, own)| (name.into(), own.display().to_string())).into();
        (page.title, page.ending) = (title_of(results), Some(format!("against {}", title_of(truth))));
        page.diagnosis = Some(scores.diagnosed(None).section(counted(scores.diagnosis.images, "image"), &pictures));
        write_report(path, &page.html(), observer)?;
    }
    Ok(Evaluated { scores: Scores::Objects(Box::new(scores)), trained_objects: None })
}
