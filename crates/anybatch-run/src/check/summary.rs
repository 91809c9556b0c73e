//! What a dataset holds, in numbers. The field names are those of `check --json`.

use std::collections::{BTreeMap, HashSet};

use anybatch_dataset::{Object, Role, Size, Split};
use anybatch_metrics::Sizes;
use anybatch_recipe::ImageSize;
use serde::Serialize;

use super::merging::{Counts, Merged};
use super::sizes;

#[derive(Serialize)]
pub(super) struct SplitSummary {
    /// Or clips.
    pub(super) images: usize,
    /// Entries for an image that the split has already.
    pub(super) repeats: usize,
    pub(super) objects: usize,
    pub(super) masks: usize,
    /// Images with no objects.
    pub(super) backgrounds: usize,
    pub(super) crowds: usize,
    pub(super) difficult: usize,
    /// Regions of no class, which are not among the objects.
    pub(super) ignored: usize,
    /// In the order of the classes.
    pub(super) per_class: Vec<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) frames: Option<usize>,
}

/// Widths and heights in pixels, ranked by area.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Spread {
    pub(super) smallest: [u32; 2],
    pub(super) median: [u32; 2],
    pub(super) largest: [u32; 2],
}

#[derive(Serialize)]
pub(super) struct Densest {
    pub(super) file: String,
    pub(super) objects: usize,
}

#[derive(Serialize)]
pub(super) struct Tiny {
    pub(super) imgsz: ImageSize,
    #[serde(skip)]
    pub(super) is_tiled: bool,
    pub(super) objects: usize,
}

#[derive(Default, Serialize)]
pub(super) struct Summary {
    pub(super) format: Option<String>,
    /// Empty for one dataset as it is.
    pub(super) choices: Vec<Counts>,
    pub(super) classes: Vec<String>,
    /// Only those that have images, in the order train, val, test.
    #[serde(serialize_with = "as_map")]
    pub(super) splits: Vec<(&'static str, SplitSummary)>,
    pub(super) image_sizes: Option<Spread>,
    pub(super) object_sizes: Option<Spread>,
    pub(super) densest: Option<Densest>,
    pub(super) tiny: Option<Tiny>,
    /// In the order of the classes. `None` for one without objects.
    pub(super) class_sizes: Vec<Option<Sizes>>,
}

fn as_map<S: serde::Serializer>(pairs: &[(&str, SplitSummary)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, split)| (name, split)))
}

fn is_object(object: &Object) -> bool {
    object.role != Role::Ignored
}

impl SplitSummary {
    fn of(split: &Split, classes: usize) -> Self {
        let mut per_class = vec![0; classes];
        split
            .objects()
            .iter()
            .filter(|object| is_object(object))
            .for_each(|object| per_class[object.class as usize] += 1);
        let files = split.samples().filter(|sample| sample.clip.is_none());
        let with_role = |role| split.objects().iter().filter(|object| object.role == role).count();
        Self {
            images: split.len(),
            repeats: files.clone().count() - files.map(|own| own.image_key()).collect::<HashSet<_>>().len(),
            objects: per_class.iter().sum(),
            masks: split
                .samples()
                .flat_map(|sample| sample.objects.iter().zip(sample.masks))
                .filter(|(object, mask)| is_object(object) && mask.is_some())
                .count(),
            backgrounds: split.samples().filter(|sample| sample.objects.is_empty() && sample.clip.is_none()).count(),
            crowds: with_role(Role::Crowd),
            difficult: with_role(Role::Difficult),
            ignored: with_role(Role::Ignored),
            per_class,
            frames: split.samples().map(|sample| sample.clip.map(|clip| clip.high.len())).sum(),
        }
    }
}

impl Spread {
    fn of(sizes: impl Iterator<Item = [u32; 2]>) -> Option<Self> {
        let mut counts = BTreeMap::<_, usize>::new();
        sizes.for_each(|size @ [width, height]| {
            *counts.entry((Size::new(width, height).pixels(), size)).or_default() += 1;
        });
        let (total, mut below) = (counts.values().sum::<usize>(), 0);
        let median = counts.iter().find(|(_, count)| {
            below += **count;
            2 * below > total
        });
        Some(Self {
            smallest: counts.first_key_value()?.0.1,
            median: median?.0.1,
            largest: counts.last_key_value()?.0.1,
        })
    }
}

fn sides([left, top, right, bottom]: [f32; 4]) -> [f32; 2] {
    [right - left, bottom - top]
}

impl Summary {
    pub(super) fn of(Merged { dataset, formats, counts }: Merged, imgsz: ImageSize, is_tiled: bool) -> Self {
        let splits = || dataset.splits().into_iter().filter(|(_, split)| !split.is_empty());
        let samples = || splits().flat_map(|(_, split)| split.samples());
        let boxes = splits()
            .flat_map(|(_, split)| split.objects())
            .filter(|object| is_object(object))
            .map(|object| sides(object.xyxy).map(|side| side.round() as u32));
        let densest = samples()
            .min_by_key(|sample| std::cmp::Reverse(sample.objects.len()))
            .filter(|sample| !sample.objects.is_empty());
        let class_sizes = sizes::by_class(samples(), dataset.classes.len(), |Size { width, height }| {
            let within = |limit: Size| (limit.width as f32 / width as f32).min(limit.height as f32 / height as f32);
            imgsz.limit().map_or(1.0, within).into()
        });
        Self {
            format: Some(formats),
            choices: if counts.len() > 1 { counts } else { Vec::new() },
            classes: dataset.classes.clone(),
            splits: splits().map(|(name, split)| (name, SplitSummary::of(split, dataset.classes.len()))).collect(),
            image_sizes: Spread::of(samples().map(|sample| [sample.size.width, sample.size.height])),
            object_sizes: Spread::of(boxes),
            densest: densest.map(|sample| Densest { file: sample.to_string(), objects: sample.objects.len() }),
            tiny: densest.map(|_| Tiny {
                imgsz,
                is_tiled,
                objects: class_sizes.iter().flatten().map(|sizes| sizes.tiny).sum(),
            }),
            class_sizes,
        }
    }
}
