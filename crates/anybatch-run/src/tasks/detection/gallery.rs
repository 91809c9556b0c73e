//! The pictures of a diagnosis: the worst images with their hits and errors, and enlarged views of single boxes.

use std::collections::HashMap;

use anybatch_dataset::{Sample, Size, counted};
use anybatch_loader::{Decoded, ImageReader};
use anybatch_media::rgb_bytes;
use anybatch_metrics::{ErrorKind, Mark, Outcome, Unlabelled, WorstImage};
use anybatch_report::{Figure, Gallery, Inspected, Outline, Thumbnail};

use crate::events::ObjectScores;

const WORST_SHOWN: usize = 6;
const CROPS_AN_IMAGE: usize = 8;
/// Of a denser image, the hits are left out first.
const MOST_OUTLINES: usize = 1000;
const UNLABELLED_SHOWN: usize = 16;
/// The longest side of a whole image and of a crop, in pixels.
const WHOLE_SIDE: u32 = 1280;
const CROP_SIDE: u32 = 192;
/// A crop is this many times its box, and at least this many pixels of the image.
const CONTEXT: f32 = 2.0;
const LEAST_CROP: f32 = 48.0;
/// Stands for an image that cannot be read.
const GREY: u8 = 60;

/// Colours of Okabe and Ito, and white, which stay apart for colour-blind readers.
const LEGEND: [(&str, [u8; 3], bool); 4] = [
    ("hit", [86, 180, 233], false),
    ("miss", [240, 228, 66], true),
    ("false alarm", [255, 94, 0], false),
    ("wrong class", [255, 255, 255], true),
];

/// Where the pixels of an evaluation's image are. Without a sample, its boxes are drawn on grey.
pub(crate) type Located<'a> = (Size, Option<Sample<'a>>);

fn caption(Mark { class, outcome, .. }: &Mark, classes: &[String]) -> String {
    let name = &classes[*class as usize];
    match *outcome {
        Outcome::Hit(score) => format!("{name} {score:.2}"),
        Outcome::FalseAlarm(score, kind) => format!("false alarm: {name} {score:.2} ({})", kind.name()),
        Outcome::Confused { class, score } => format!("{name}, taken for {} {score:.2}", classes[class as usize]),
        Outcome::Mislocated => format!("missed {name}: the box fits badly"),
        Outcome::LowConfidence(score) => format!("missed {name}: confidence only {score:.3}"),
        Outcome::Undetected => format!("missed {name}: not detected"),
    }
}

/// Its place in [`LEGEND`].
fn style_of(mark: &Mark) -> usize {
    match mark.outcome {
        Outcome::Hit(_) => 0,
        Outcome::Mislocated | Outcome::LowConfidence(_) | Outcome::Undetected => 1,
        Outcome::FalseAlarm(..) => 2,
        Outcome::Confused { .. } => 3,
    }
}

/// Each class and style of error comes once before any comes twice. Within a turn, the smallest box comes first.
fn errors_to_enlarge(marks: &[Mark]) -> Vec<&Mark> {
    let area = |Mark { xyxy: [left, top, right, bottom], .. }: &Mark| (right - left) * (bottom - top);
    let mut errors: Vec<_> = marks.iter().filter(|mark| style_of(mark) > 0).collect();
    errors.sort_by(|one, other| area(one).total_cmp(&area(other)));
    let mut seen = HashMap::new();
    errors.sort_by_cached_key(|mark| {
        *seen.entry((mark.class, style_of(mark))).and_modify(|turn| *turn += 1).or_insert(0)
    });
    errors.truncate(CROPS_AN_IMAGE);
    errors
}

struct Canvas<'a> {
    size: Size,
    image: Option<Decoded<'a>>,
    classes: &'a [String],
}

impl Canvas<'_> {
    /// `shows` is a left, top, width and height. `longest` is the figure's longer side.
    fn figure(&self, shows: [u32; 4], longest: u32, caption_text: String, marks: &[Mark]) -> Figure {
        let scale = f64::from(longest) / f64::from(shows[2].max(shows[3]));
        let [width, height] = [shows[2], shows[3]].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
        let size = Size::new(width, height);
        let rgb = self.image.map_or_else(|| vec![GREY; rgb_bytes(size)], |image| image.part(shows, size));
        let [left, top, right, bottom] =
            [shows[0], shows[1], shows[0] + shows[2], shows[1] + shows[3]].map(|at| at as f32);
        let shown = marks
            .iter()
            .filter(|Mark { xyxy, .. }| xyxy[0] < right && xyxy[2] > left && xyxy[1] < bottom && xyxy[3] > top);
        let (hits, errors): (Vec<_>, Vec<_>) = shown.partition(|mark| style_of(mark) == 0);
        // The last one lies on top.
        let outlines =
            errors.into_iter().chain(hits).take(MOST_OUTLINES).collect::<Vec<_>>().into_iter().rev().map(|mark| {
                let (_, colour, is_dashed) = LEGEND[style_of(mark)];
                Outline { xyxy: mark.xyxy, name: caption(mark, self.classes), colour, is_dashed }
            });
        Thumbnail::of_part(rgb, [width, height], shows).into_figure(caption_text, outlines.collect())
    }

    fn whole(&self, caption_text: String, marks: &[Mark]) -> Figure {
        let Size { width, height } = self.size;
        self.figure([0, 0, width, height], width.max(height).min(WHOLE_SIDE), caption_text, marks)
    }

    fn crop(&self, [left, top, right, bottom]: [f32; 4], caption_text: String, marks: &[Mark]) -> Figure {
        let side = (CONTEXT * (right - left).max(bottom - top)).max(LEAST_CROP) as u32;
        let span = |centre: f32, length: u32| {
            let side = side.min(length);
            (((centre - side as f32 / 2.0) as u32).min(length - side), side)
        };
        let ((x, width), (y, height)) =
            (span(left.midpoint(right), self.size.width), span(top.midpoint(bottom), self.size.height));
        self.figure([x, y, width, height], CROP_SIDE, caption_text, marks)
    }
}

/// It holds one decoded image at a time.
pub(crate) fn gallery<'a>(scores: &ObjectScores, locate: impl Fn(usize) -> Located<'a>) -> Gallery {
    let (mut reader, classes) = (ImageReader::default(), &scores.classes[..]);
    let mut gallery = Gallery { legend: LEGEND.into(), ..Gallery::default() };
    for WorstImage { image, errors, objects, marks, .. } in scores.diagnosis.worst_images.iter().take(WORST_SHOWN) {
        let (size, sample) = locate(*image);
        let canvas = Canvas { size, image: sample.and_then(|sample| reader.read(sample).ok()), classes };
        let (name, absent) =
            (scores.short_name(*image), if canvas.image.is_some() { "" } else { "; the image was not found" });
        let whole = canvas
            .whole(format!("{name}: {}, {}{absent}", counted(*errors, "error"), counted(*objects, "object")), marks);
        let crops =
            errors_to_enlarge(marks).into_iter().map(|mark| canvas.crop(mark.xyxy, caption(mark, classes), marks));
        gallery.worst.push(Inspected { whole, crops: crops.collect() });
    }
    for &Unlabelled { image, detection } in scores.diagnosis.unlabelled.0.iter().take(UNLABELLED_SHOWN) {
        let (size, sample) = locate(image);
        let canvas = Canvas { size, image: sample.and_then(|sample| reader.read(sample).ok()), classes };
        let outcome = Outcome::FalseAlarm(detection.score, ErrorKind::Background);
        let text =
            format!("{} {:.2} in {}", classes[detection.class as usize], detection.score, scores.short_name(image));
        gallery.unlabelled.push(canvas.crop(
            detection.xyxy,
            text,
            &[Mark { xyxy: detection.xyxy, class: detection.class, outcome }],
        ));
    }
    gallery
}
