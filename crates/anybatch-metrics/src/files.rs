//! Scoring a COCO results file against a ground-truth file.

use std::path::Path;

use anybatch_dataset::coco::{Annotation, Image, Truth};
use anybatch_dataset::{Finding, Refusal, Role, Size};

use crate::matching::{Candidate, Region, Target};
use crate::{Density, Diagnoser, Evaluator, Statistics};

/// Results with their ground truth. Boxes are taken as written, in `f64` and unrepaired, and no image file is opened.
pub struct ResultsFile<'a> {
    truth_path: &'a Path,
    results_path: &'a Path,
    truth: Truth,
    results: Vec<Annotation>,
    /// The images, in the order in which they are scored.
    order: Vec<usize>,
}

fn role_of(object: &Annotation) -> Role {
    match (object.is_of_any_class, object.is_crowd) {
        (true, _) => Role::Ignored,
        (_, true) => Role::Crowd,
        _ => Role::Ordinary,
    }
}

fn score_of(result: &Annotation) -> f64 {
    result.score.unwrap_or_default()
}

impl<'a> ResultsFile<'a> {
    pub fn read(truth_path: &'a Path, results_path: &'a Path, masks: bool) -> Result<Self, Refusal> {
        let truth = Truth::read(truth_path, masks)?;
        let results = truth.read_results(results_path)?;
        // pycocotools ranks equal scores by image id. File names give that order on COCO itself, whatever the ids become.
        let mut order: Vec<usize> = (0..truth.images.len()).collect();
        order.sort_by_key(|&image| &truth.images[image].file_name);
        Ok(Self { truth_path, results_path, truth, results, order })
    }

    pub fn classes(&self) -> &[String] {
        &self.truth.classes
    }

    /// By its number in a diagnosis.
    pub fn image(&self, number: usize) -> &Image {
        &self.truth.images[self.order[number]]
    }

    /// Signs that the results were written in another form than COCO's.
    pub fn doubts(&self) -> Vec<String> {
        let most = |is_so: &dyn Fn(&Annotation) -> bool| {
            10 * self.results.iter().filter(|own| is_so(own)).count() > 9 * self.results.len()
        };
        let is_outside = |own: &Annotation| {
            let ([x, y, width, height], size) = (own.xywh, self.truth.images[own.image as usize].size);
            size.is_some_and(|size| {
                x + width > 1.05 * f64::from(size.width) || y + height > 1.05 * f64::from(size.height)
            })
        };
        let are_corners = most(&|own| own.xywh[2] >= own.xywh[0] && own.xywh[3] >= own.xywh[1])
            && 5 * self.results.iter().filter(|own| is_outside(own)).count() > self.results.len();
        let doubts = [
            (self.results.is_empty(), "has no detections"),
            (most(&|own| own.xywh.iter().all(|side| *side <= 1.0)), "seems to have fractions in `bbox`; write pixels"),
            (are_corners, "seems to have two corners in `bbox`; write left, top, width and height"),
            (
                self.results.iter().any(|own| !(0.0..=1.0).contains(&score_of(own))),
                "has scores outside 0 to 1; AP is right, but for the thresholds they must be from 0 to 1",
            ),
        ];
        doubts
            .into_iter()
            .filter(|own| own.0)
            .map(|(_, text)| format!("{} {text}", self.results_path.display()))
            .collect()
    }

    pub fn density(&self) -> Density {
        let mut density = Density::default();
        for objects in by_image(&self.truth.annotations, self.order.len()) {
            density.add(objects.into_iter().map(|object| (object.class, role_of(object))));
        }
        density
    }

    pub fn score_boxes(&self, max_scored: usize) -> Result<(Statistics, Diagnoser), Refusal> {
        let classes = self.classes().len();
        let (mut evaluator, mut diagnoser) = (Evaluator::new(classes, max_scored), Diagnoser::new(classes));
        self.for_each_image(false, |targets, candidates| {
            diagnoser.add_image(&targets, &candidates, None);
            evaluator.add_image(targets, candidates);
        })?;
        Ok((evaluator.finish(), diagnoser))
    }

    /// The files must have been read with their masks.
    pub fn score_masks(&self, max_scored: usize) -> Result<Statistics, Refusal> {
        let mut evaluator = Evaluator::new(self.classes().len(), max_scored);
        self.for_each_image(true, |targets, candidates| evaluator.add_image(targets, candidates))?;
        Ok(evaluator.finish())
    }

    /// For each result, the number of different scores above its own. This keeps apart those that differ only in `f64`.
    fn ranks(&self) -> Vec<u32> {
        let mut sorted: Vec<_> = self.results.iter().map(|result| score_of(result) + 0.0).zip(0_u32..).collect();
        sorted.sort_unstable_by(|one, other| other.0.total_cmp(&one.0));
        let mut ranks = vec![0; sorted.len()];
        for (rank, equals) in (0..).zip(sorted.chunk_by(|one, other| one.0.total_cmp(&other.0).is_eq())) {
            for &(_, index) in equals {
                ranks[index as usize] = rank;
            }
        }
        ranks
    }

    fn for_each_image(&self, masks: bool, mut add: impl FnMut(Vec<Target>, Vec<Candidate>)) -> Result<(), Finding> {
        let objects_by_image = by_image(&self.truth.annotations, self.order.len());
        let (results_by_image, ranks) = (by_image(&self.results, self.order.len()), self.ranks());
        for &image in &self.order {
            let (objects, results) = (&objects_by_image[image], &results_by_image[image]);
            let size_of_a_mask = || objects.iter().chain(results).find_map(|each| each.mask.as_ref()?.size);
            let size = self.truth.images[image].size.or_else(size_of_a_mask);
            let region =
                |file, each: &Annotation| if masks { mask_of(file, each, size) } else { Ok(Region::Box(each.xywh)) };
            let target = |object: &&Annotation| {
                let (region, role) = (region(self.truth_path, object)?, role_of(object));
                Ok(Target { area: object.area.unwrap_or(region.area()), region, class: object.class, role })
            };
            let candidate = |result: &&Annotation| {
                let region = region(self.results_path, result)?;
                let rank = ranks[self.results.element_offset(result).expect("it is one of them")];
                // pycocotools sizes a result by its box if it has one, even when it scores the mask.
                let area = if result.states_box { result.xywh[2] * result.xywh[3] } else { region.area() };
                Ok(Candidate { region, area, score: score_of(result) as f32, rank, class: result.class })
            };
            let targets = objects.iter().map(target).collect::<Result<_, Finding>>()?;
            add(targets, results.iter().map(candidate).collect::<Result<_, Finding>>()?);
        }
        Ok(())
    }
}

fn by_image(annotations: &[Annotation], images: usize) -> Vec<Vec<&Annotation>> {
    let mut groups = vec![Vec::new(); images];
    for annotation in annotations {
        groups[annotation.image as usize].push(annotation);
    }
    groups
}

fn mask_of(file: &Path, annotation: &Annotation, image: Option<Size>) -> Result<Region, Finding> {
    let error = |code, message: String, remedy| Finding::error(code, file, message, remedy).at(annotation.line);
    let lacking =
        || error("bad-mask", "an annotation has no `segmentation`".into(), "add it, or score boxes without --masks");
    let mask = annotation.mask.as_ref().ok_or_else(lacking)?;
    let image = image.ok_or_else(|| {
        error("bad-mask", "a polygon's image has no size".into(), "give the ground truth's images `width` and `height`")
    })?;
    match mask.size.filter(|&size| size != image) {
        Some(size) => {
            let message = format!("a mask is for a {size} image, but its image is {image}");
            Err(error("size-mismatch", message, "encode the mask at the original image's size"))
        }
        None => Ok(Region::of_runs(mask.shape.runs(image))),
    }
}
