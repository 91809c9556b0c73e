//! The file that says which class each value or colour of the masks is.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::regions::{COLOUR, of_colour};
use crate::io::files::{has_extension, lower_name};
use crate::io::text;
use crate::types::Finding;

/// Of CamVid, of Kaggle's datasets, of Roboflow, of CVAT and of labelme.
const LISTS: [&str; 7] = [
    "label_colors.txt",
    "class_dict.csv",
    "_classes.csv",
    "labelmap.txt",
    "class_names.txt",
    "classes.txt",
    "labels.txt",
];
const NO_CLASS: [&str; 6] = ["background", "void", "unlabeled", "unlabelled", "ignore", "unknown"];

/// `None` for a value that stands for no object.
pub(super) type Names = HashMap<u32, Option<String>>;

pub(super) fn find(files: &[PathBuf]) -> Option<&Path> {
    let lists = files.iter().filter(|file| LISTS.contains(&lower_name(file).as_str()));
    lists.min_by_key(|file| file.components().count()).map(PathBuf::as_path)
}

pub(super) struct List {
    pub(super) names: Names,
    pub(super) has_colours: bool,
}

impl List {
    pub(super) fn only_class(&self) -> Option<String> {
        let classes: BTreeSet<_> = self.names.values().flatten().collect();
        classes.first().filter(|_| classes.len() == 1).map(|&class| class.clone())
    }
}

/// A row has a name, and a colour, a value or neither. In a grey mask, a colour's value is its row's number.
pub(super) fn read(file: &Path) -> Result<List, Finding> {
    let contents = text::read(file)?;
    let split = |(_, row): (u32, &str)| {
        let fields = row.split(|c: char| c.is_whitespace() || ",;:\"".contains(c)).filter(|field| !field.is_empty());
        let (numbers, words): (Vec<_>, Vec<_>) = fields.partition(|field| field.parse::<u16>().is_ok());
        (words.join(" "), numbers.iter().filter_map(|number| number.parse().ok()).collect::<Vec<u16>>())
    };
    let has_header = |(place, (_, numbers)): &(usize, (String, Vec<u16>))| {
        *place == 0 && numbers.is_empty() && has_extension(file, &["csv"])
    };
    let mut rows: Vec<_> =
        text::rows(&contents).map(split).enumerate().filter(|row| !has_header(row)).map(|(_, row)| row).collect();
    // Otherwise the numbers are parts of names, such as `type 2`.
    let are_distinct = rows.iter().map(|(name, _)| name).collect::<BTreeSet<_>>().len() == rows.len();
    if !are_distinct || !rows.iter().all(|(_, numbers)| !numbers.is_empty() && numbers.len() == rows[0].1.len()) {
        rows = text::rows(&contents).map(|(_, row)| (row.to_owned(), Vec::new())).collect();
    }
    let has_colours = rows.first().is_some_and(|(_, numbers)| numbers.len() >= 3);
    let is_class = |name: &String| !NO_CLASS.contains(&name.trim_matches('_').to_lowercase().as_str());
    rows.retain(|(name, _)| name != "__ignore__");
    // 0 is the background, whether or not the list has a row for it.
    let first = u32::from(rows.first().is_some_and(|(name, _)| is_class(name)));
    let (mut by_position, mut by_value) = (Names::new(), Names::new());
    for (position, (name, numbers)) in (0..).zip(rows) {
        let name = Some(name).filter(|name| !name.is_empty() && is_class(name));
        match numbers[..] {
            [.., red, green, blue] => {
                by_position.insert(position, name.clone());
                by_value.insert(of_colour([red, green, blue].map(|level| level as u8)), name)
            }
            [value, ..] => by_value.insert(value.into(), name),
            [] => by_value.insert(first + position, name),
        };
    }
    by_position.extend(by_value);
    Ok(List { names: by_position, has_colours })
}

/// For a value that no list names.
pub(super) fn of_value(value: u32) -> String {
    if value & COLOUR == 0 { value.to_string() } else { format!("#{:06x}", value & !COLOUR) }
}
