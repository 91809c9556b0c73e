//! A few of a run's images, for its report.

use anybatch_dataset::{Sample, Size, counted};
use anybatch_loader::{Clips, enlarge, enlarged};
use anybatch_media::colour_of;
use anybatch_report::{Figure, Outline, Thumbnail};

use crate::{Images, Prediction};

/// Of a batch, and of an evaluation.
pub(crate) const SHOWN: usize = 4;
/// Evaluation keeps far less likely boxes, for the tail of the precision curve.
const LEAST_SCORE: f32 = 0.25;

/// Without its folders.
pub(crate) fn short_name(sample: Sample<'_>) -> String {
    let record = sample.record.map(|record| format!(", record {}", record.number)).unwrap_or_default();
    format!("{}{record}", sample.path.file_name().unwrap_or_default().display())
}

fn thumbnail(rgb: &[u8], Size { width, height }: Size) -> Thumbnail {
    Thumbnail::of(rgb, [width, height])
}

fn plain(rgb: &[u8], size: Size, caption: String) -> Figure {
    thumbnail(rgb, size).into_figure(caption, Vec::new())
}

impl Images {
    pub(crate) fn share_of(&self, image: usize) -> &[u8] {
        let length = self.pixels.len() / self.sizes.len();
        &self.pixels[image * length..][..length]
    }

    /// With its labels; a clip is shown by its large frame.
    pub(crate) fn labelled(&self, image: usize, classes: &[String], name: &str) -> Figure {
        let size = self.sizes[image];
        if self.layers > 1 {
            return plain(Clips::centre_frames(self.share_of(image), size).1, enlarged(size), name.to_owned());
        }
        let first = self.counts[..image].iter().sum::<u32>() as usize;
        let (objects, mut picture) =
            (first..first + self.counts[image] as usize, thumbnail(self.share_of(image), size));
        let [width, height] = picture.size();
        for (object, mask) in objects.clone().filter_map(|object| Some((object, self.masks.get(object)?.as_ref()?))) {
            let mut rows = vec![0; (width * height) as usize];
            mask.cut([0.0, 0.0, size.width.into(), size.height.into()], Size::new(width, height), &mut rows);
            let covered = (0..).zip(rows).filter(|(_, is_set)| *is_set != 0).map(|(at, _)| [at % width, at / width]);
            picture.tint(covered, colour_of(self.labels[object]));
        }
        let outline = |object: usize| {
            let class = self.labels[object];
            Outline { xyxy: self.boxes[object], name: classes[class as usize].clone(), colour: colour_of(class) }
        };
        picture.into_figure(format!("{name}: {}", counted(objects.len(), "label")), objects.map(outline).collect())
    }

    pub(crate) fn predicted(&self, image: usize, classes: &[String], prediction: &Prediction) -> Figure {
        let mut picture = thumbnail(self.share_of(image), self.sizes[image]);
        let [width, height] = picture.size();
        let scale = width as f32 / self.sizes[image].width as f32;
        let likely = || prediction.detections.iter().take_while(|found| found.score >= LEAST_SCORE);
        for (found, mask) in likely().zip(prediction.masks()) {
            let runs = mask.paste(found.xyxy.map(|edge| edge * scale), Size::new(width, height));
            let covered = runs.spans().iter().flat_map(|span| (span.top..span.bottom).map(|y| [span.x, y]));
            picture.tint(covered, colour_of(found.class));
        }
        let outlines: Vec<_> = likely()
            .map(|found| Outline {
                xyxy: found.xyxy,
                name: format!("{} {:.2}", classes[found.class as usize], found.score),
                colour: colour_of(found.class),
            })
            .collect();
        picture.into_figure(format!("{} of {LEAST_SCORE} or more", counted(outlines.len(), "prediction")), outlines)
    }

    /// The true frame, the model's and bicubic's.
    pub(crate) fn enlargements(&self, clip: usize, found: &[u8], name: &str) -> Vec<Figure> {
        let size = self.sizes[clip];
        let (small, truth) = Clips::centre_frames(self.share_of(clip), size);
        let frames = [(truth, name), (found, "the model"), (&enlarge(small, size), "bicubic")];
        frames.map(|(rgb, caption)| plain(rgb, enlarged(size), caption.to_owned())).into()
    }
}
