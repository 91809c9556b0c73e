//! KITTI, VisDrone and DOTA: a text file for each image, with a row for each object, in pixels.

use std::path::PathBuf;

use crate::formats::labelled::{Collector, FilePerImage, with_namesakes};
use crate::formats::{Folder, Reader};
use crate::io::text::{self, quoted};
use crate::types::draft::{LARGEST_FRACTION, Reading};
use crate::types::outline::{Drawn, Outline};
use crate::types::part::Part;
use crate::types::{Finding, Format, Role, limits};

/// Categories 1 to 10. 0 is an ignored region, and so for VisDrone's own scoring is 11, `others`.
const VISDRONE_CLASSES: [&str; 10] =
    ["pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor"];

struct Row {
    /// `None` for an ignored region.
    class: Option<String>,
    role: Role,
    drawn: Drawn,
    /// Whether some number is too large to be a fraction, as it would be in a YOLO file.
    is_in_pixels: bool,
    ignored: &'static [Part],
}

struct Benchmark {
    format: Format,
    classes: &'static [&'static str],
    /// For the remedy.
    form: &'static str,
    parse: fn(&[&str]) -> Option<Row>,
}

const KITTI: Benchmark = Benchmark {
    format: Format::Kitti,
    classes: &[],
    form: "the class and 14 numbers, of which the fourth to seventh are left, top, right and bottom",
    parse: kitti,
};
const VISDRONE: Benchmark = Benchmark {
    format: Format::VisDrone,
    classes: &VISDRONE_CLASSES,
    form: "`left,top,width,height,score,category,truncation,occlusion`, with a category from 0 to 11",
    parse: visdrone,
};
const DOTA: Benchmark =
    Benchmark { format: Format::Dota, classes: &[], form: "`x1 y1 x2 y2 x3 y3 x4 y4 class difficult`", parse: dota };

macro_rules! reader {
    ($reader:ident, $name:literal, $benchmark:ident) => {
        pub(super) const $reader: Reader = Reader {
            name: $name,
            formats: &[$benchmark.format],
            extensions: &["txt"],
            recognises: |file| $benchmark.begins(&text::peek(file)),
            read_folder: |folder, _, findings| Some(Ok($benchmark.read(folder, folder.labels(&$reader)?, findings))),
            ..Reader::DEFAULT
        };
    };
}
reader!(KITTI_READER, "KITTI", KITTI);
reader!(VISDRONE_READER, "VisDrone", VISDRONE);
reader!(DOTA_READER, "DOTA", DOTA);

/// Whether a text file that begins so is of one of the three.
pub(super) fn begins(start: &str) -> bool {
    [KITTI, VISDRONE, DOTA].iter().any(|benchmark| benchmark.begins(start))
}

fn numbers(fields: &[&str]) -> Option<Vec<f64>> {
    fields.iter().map(|field| text::number(field)).collect()
}

fn are_pixels(numbers: &[f64]) -> bool {
    numbers.iter().any(|number| *number > LARGEST_FRACTION)
}

fn kitti(fields: &[&str]) -> Option<Row> {
    let (class, rest) = fields.split_first().filter(|(class, _)| text::number(class).is_none())?;
    let values = numbers(rest).filter(|values| (14..=15).contains(&values.len()))?;
    let (xyxy, is_ignored) = ([values[3], values[4], values[5], values[6]], class.eq_ignore_ascii_case("DontCare"));
    // Tools that draw only 2D boxes fill the rest with zeros or negative numbers.
    let ignored: &[Part] = match (values[7] > 0.0, values.len()) {
        (true, 14) => &[Part::Box3d],
        (true, _) => &[Part::Box3d, Part::Score],
        (false, 14) => &[],
        (false, _) => &[Part::Score],
    };
    Some(Row {
        class: (!is_ignored).then(|| (*class).to_owned()),
        role: if is_ignored { Role::Ignored } else { Role::Ordinary },
        drawn: Outline::rectangle(xyxy, 0.0),
        is_in_pixels: are_pixels(&xyxy),
        ignored,
    })
}

fn visdrone(fields: &[&str]) -> Option<Row> {
    let [left, top, width, height, score, category, _, _] = numbers(fields)?.try_into().ok()?;
    (category.fract() == 0.0 && (0.0..=11.0).contains(&category) && [0.0, 1.0].contains(&score)).then_some(())?;
    let class = VISDRONE_CLASSES.get((category as usize).wrapping_sub(1));
    Some(Row {
        class: class.map(|name| (*name).to_owned()),
        // A score of 0 asks that the box be left out of scoring.
        role: class.map_or(Role::Ignored, |_| Role::of(score == 0.0, false)),
        drawn: Outline::rectangle([left, top, left + width, top + height], 0.0),
        is_in_pixels: are_pixels(&[top, width, height]),
        ignored: &[],
    })
}

fn dota(fields: &[&str]) -> Option<Row> {
    let (corners, rest) = fields.split_at_checked(8)?;
    let (corners, difficulty) = (numbers(corners)?, rest.last().and_then(|last| text::number(last)));
    let class = &rest[..rest.len() - usize::from(difficulty.is_some())];
    class.first().filter(|word| text::number(word).is_none())?;
    Some(Row {
        class: Some(class.join(" ")),
        role: Role::of(false, difficulty.is_some_and(|difficulty| difficulty != 0.0)),
        drawn: Outline::around(corners.as_chunks().0),
        is_in_pixels: are_pixels(&corners),
        ignored: &[],
    })
}

/// Without the two lines that DOTA's files begin with.
fn rows(contents: &str) -> impl Iterator<Item = (u32, &str)> {
    text::rows(contents).filter(|(_, row)| !["imagesource", "gsd"].iter().any(|key| row.starts_with(key)))
}

impl Benchmark {
    fn begins(&self, start: &str) -> bool {
        // ICDAR's rows of text are DOTA's with commas, and their words are no classes.
        let is_icdar = |row: &str| self.format == Format::Dota && row.matches(',').count() >= 8;
        rows(start)
            .take(3)
            .filter(|(_, row)| !is_icdar(row))
            .any(|(_, row)| (self.parse)(&text::fields(row)).is_some_and(|row| row.is_in_pixels))
    }

    fn read(&self, folder: &Folder<'_>, recognised: Vec<PathBuf>, findings: &mut Vec<Finding>) -> Reading {
        let format = FilePerImage { format: self.format, declared_classes: self.classes, masks: false };
        format.read(folder, &with_namesakes(folder, recognised, "txt"), findings, |decoder, collector| {
            let contents = decoder.read(collector.file)?;
            limits::check_objects(collector.file, rows(&contents).count())?;
            rows(&contents).for_each(|(line, row)| self.collect(line, row, collector));
            Ok(None)
        })
    }

    fn collect(&self, line: u32, row: &str, collector: &mut Collector<'_>) {
        let Some(Row { class, role, drawn, ignored, .. }) = (self.parse)(&text::fields(row)) else {
            let message = format!("{} is not a row of {} labels", quoted(row), self.format);
            return collector
                .fail(Finding::error("bad-row", collector.file, message, format!("write {}", self.form)).at(line));
        };
        if let Some(label) = collector.add(class, "box", line, drawn) {
            label.role = role;
            label.ignored = ignored.iter().fold(label.ignored, |parts, &part| parts.with(part, true));
        }
    }
}
