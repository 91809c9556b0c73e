//! What `check` prints, for people and as JSON.

use std::fmt;

use anybatch_dataset::{Finding, counted, grouped, printable};
use anybatch_metrics::TINY_SIDE;
use anybatch_recipe::ImageSize;
use serde::Serialize;

use super::merging::{Counts, Merged};
use super::summary::{SplitSummary, Spread, Summary};
use super::{are_bearable, sizes};

/// Of more classes than this, only the most and the least frequent are shown.
const MOST_CLASSES_SHOWN: usize = 30;

type Count = fn(&SplitSummary) -> usize;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    summary: Summary,
    /// Errors first.
    findings: Vec<Finding>,
}

impl Report {
    pub(super) fn of(merged: Option<Merged>, mut findings: Vec<Finding>, imgsz: ImageSize, is_tiled: bool) -> Self {
        findings.sort_by_key(|finding| !finding.is_error());
        Self { summary: merged.map(|merged| Summary::of(merged, imgsz, is_tiled)).unwrap_or_default(), findings }
    }

    pub fn first_error(&self) -> Option<String> {
        self.findings.first().filter(|first| first.is_error()).map(|first| printable(&first.to_string()))
    }

    fn errors(&self) -> usize {
        self.findings.iter().filter(|finding| finding.is_error()).count()
    }

    fn verdict(&self) -> String {
        let (errors, warnings) = (self.errors(), self.findings.len() - self.errors());
        let advice = match errors {
            0 => "",
            _ if are_bearable(&self.findings) && !self.summary.splits.is_empty() => {
                "; the counts leave the errors out, as --skip-bad does"
            }
            _ => "; the data cannot be trained on as it is",
        };
        format!("{}, {}{advice}", counted(errors, "error"), counted(warnings, "warning"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.summary.splits.is_empty() {
            writeln!(f, "{}", self.summary)?;
        }
        if !self.findings.is_empty() {
            writeln!(f, "{}\n", grouped(&self.findings))?;
        }
        f.write_str(&self.verdict())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [smallest, median, largest] = [self.smallest, self.median, self.largest].map(|[w, h]| format!("{w}x{h}"));
        if smallest == largest {
            write!(f, "all {median}")
        } else {
            write!(f, "from {smallest} to {largest}, median {median}")
        }
    }
}

impl Summary {
    /// Numbers come first, since names are of any width.
    fn row(&self, f: &mut fmt::Formatter<'_>, name: &str, count: impl Fn(&SplitSummary) -> usize) -> fmt::Result {
        self.splits.iter().try_for_each(|(_, split)| write!(f, "{:>9}", count(split)))?;
        writeln!(f, "  {}", printable(name))
    }

    /// The smallest classes first.
    fn size_rows(&self, f: &mut fmt::Formatter<'_>, imgsz: ImageSize) -> fmt::Result {
        let mut classes: Vec<_> =
            (0..).zip(&self.class_sizes).filter_map(|(class, sizes)| Some((class, (*sizes)?))).collect();
        classes.sort_by(|one, other| one.1.median_resized_side.total_cmp(&other.1.median_resized_side));
        let objects = |class: usize| self.splits.iter().map(|(_, split)| split.per_class[class]).sum::<usize>();
        writeln!(f, "\nThe shorter side of each class's objects, in px")?;
        writeln!(f, "{:>9}{:>9}{:>20}{:>15}", "median", "resized", format!("under {TINY_SIDE} px"), "needs --imgsz")?;
        for &(class, sizes) in classes.iter().take(MOST_CLASSES_SHOWN) {
            let (tiny, name) = (format!("{} of {}", sizes.tiny, objects(class)), printable(&self.classes[class]));
            writeln!(
                f,
                "{:>9.1}{:>9.1}{tiny:>20}{:>15}  {name}",
                sizes.median_side, sizes.median_resized_side, sizes.imgsz
            )?;
        }
        if let Some(more @ 1..) = classes.len().checked_sub(MOST_CLASSES_SHOWN) {
            writeln!(f, "{:>53}  {more} classes of larger objects, which --json lists", "...")?;
        }
        sizes::advice(&self.classes, &self.class_sizes, self.tiny.as_ref().is_some_and(|tiny| tiny.is_tiled))
            .map_or(Ok(()), |advice| writeln!(f, "\nAt --imgsz {imgsz}, {advice}."))
    }

    fn choice_rows(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:>9}{:>14}{:>15}{:>12}{:>13}  after",
            "classes", "train images", "train objects", "val images", "val objects"
        )?;
        for Counts { after, classes, train_images, train_objects, val_images, val_objects } in &self.choices {
            writeln!(
                f,
                "{classes:>9}{train_images:>14}{train_objects:>15}{val_images:>12}{val_objects:>13}  {}",
                printable(after)
            )?;
        }
        writeln!(f)
    }

    fn class_rows(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut classes: Vec<_> = (0..self.classes.len()).collect();
        let hidden = if classes.len() > MOST_CLASSES_SHOWN {
            MOST_CLASSES_SHOWN / 3..classes.len() - MOST_CLASSES_SHOWN / 3
        } else {
            0..0
        };
        if !hidden.is_empty() {
            classes.sort_by_key(|&class| std::cmp::Reverse(self.splits[0].1.per_class[class]));
        }
        for (place, class) in classes.into_iter().enumerate() {
            if !hidden.contains(&place) {
                self.row(f, &self.classes[class], |split| split.per_class[class])?;
            } else if place == hidden.start {
                writeln!(
                    f,
                    "{:>1$}  {2} more classes, which --json lists",
                    "...",
                    9 * self.splits.len(),
                    hidden.len()
                )?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (format, has_clips) =
            (self.format.as_deref().unwrap_or_default(), self.splits.iter().any(|(_, split)| split.frames.is_some()));
        match self.classes.len() {
            0 => writeln!(f, "{format}\n"),
            1 => writeln!(f, "{format}, 1 class\n"),
            count => writeln!(f, "{format}, {count} classes\n"),
        }?;
        if !self.choices.is_empty() {
            self.choice_rows(f)?;
        }
        self.splits.iter().try_for_each(|(name, _)| write!(f, "{name:>9}"))?;
        writeln!(f)?;
        self.row(f, if has_clips { "clips" } else { "images" }, |split| split.images)?;
        let rows: [(_, Count); 8] = [
            ("repeats among them", |split| split.repeats),
            ("frames", |split| split.frames.unwrap_or(0)),
            ("backgrounds", |split| split.backgrounds),
            ("objects", |split| split.objects),
            ("with masks", |split| split.masks),
            ("crowds", |split| split.crowds),
            ("difficult", |split| split.difficult),
            ("ignored regions", |split| split.ignored),
        ];
        for (name, count) in rows.into_iter().filter(|(_, count)| self.splits.iter().any(|(_, split)| count(split) > 0))
        {
            self.row(f, name, count)?;
        }
        if !self.classes.is_empty() {
            writeln!(f)?;
            self.class_rows(f)?;
        }
        writeln!(f)?;
        for (heading, spread) in [("images", self.image_sizes), ("objects", self.object_sizes)] {
            spread.map_or(Ok(()), |spread| writeln!(f, "{heading:<8} {spread}"))?;
        }
        if let Some((densest, tiny)) = self.densest.as_ref().zip(self.tiny.as_ref()) {
            writeln!(f, "densest  {} in {}", counted(densest.objects, "object"), printable(&densest.file))?;
            let total: usize = self.splits.iter().map(|(_, split)| split.objects).sum();
            writeln!(
                f,
                "tiny     {} of {total} objects have a side under {TINY_SIDE} px at --imgsz {}",
                tiny.objects, tiny.imgsz
            )?;
            self.size_rows(f, tiny.imgsz)?;
        }
        Ok(())
    }
}
