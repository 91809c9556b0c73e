//! Lists of class names, one per line. labelImg writes one into every folder, each in the order that it met the
//! classes.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::config;
use crate::io::files::{Listing, has_extension, lower_name};
use crate::io::text::{self, quoted};
use crate::types::Finding;
use crate::types::draft::{Draft, SplitName};
use crate::types::paths::folder_of;

pub(super) fn read(file: &Path) -> Result<Vec<String>, Finding> {
    let contents = text::read(file)?;
    let lines: Vec<_> = text::lines(&contents).collect();
    let is_spaced_by = |step: u32| lines.windows(2).all(|pair| pair[1].0 == pair[0].0 + step);
    // Windows' line ends, written twice over, leave a blank after every line.
    if !is_spaced_by(2)
        && let Some(gap) = lines.windows(2).find(|pair| pair[1].0 > pair[0].0 + 1)
    {
        let message = "this line is blank, and some tools count a blank line as a class while others do not";
        return Err(Finding::error("bad-config", file, message, "delete it, or write a name there").at(gap[0].0 + 1));
    }
    Ok(lines.into_iter().map(|(_, name)| name.to_owned()).collect())
}

fn is_list(file: &Path) -> bool {
    has_extension(file, &["names", "labels"]) || ["classes.txt", "labels.txt"].contains(&lower_name(file).as_str())
}

/// All of a dataset's lists, joined by name.
#[derive(Default)]
pub(super) struct Lists {
    pub(super) names: Vec<String>,
    /// The class of each line of each list. The first list is the one nearest the top, and serves where no other does.
    classes: Vec<Vec<u32>>,
    by_folder: HashMap<PathBuf, usize>,
    /// By the `data.yaml` that the names are from, if they are.
    pub(super) has_keypoints: bool,
}

impl Lists {
    pub(super) fn of(root: &Path, files: &[PathBuf]) -> Result<Self, Finding> {
        let mut found: Vec<_> = files.iter().filter(|file| is_list(file)).collect();
        found.sort_by_key(|file| file.components().count());
        let mut lists = Self::default();
        let mut firsts = HashMap::new();
        for file in found {
            let names = read(file)?;
            let (first, theirs) = firsts.entry(folder_of(file)).or_insert_with(|| (file, names.clone()));
            if !names.is_empty() && !theirs.is_empty() && *theirs != names {
                let message = format!("{} lists other classes, or in another order", first.display());
                let remedy = "remove the list that does not match the labels";
                return Err(Finding::error("bad-config", file, message, remedy));
            }
            lists.add(folder_of(file), names);
        }
        if lists.names.is_empty()
            && let Some((names, has_keypoints)) = names_above(root)
        {
            lists.add(root, names);
            lists.has_keypoints = has_keypoints;
        }
        Ok(lists)
    }

    fn add(&mut self, folder: &Path, names: Vec<String>) {
        if names.is_empty() || self.by_folder.contains_key(folder) {
            return;
        }
        let known: HashMap<String, u32> = self.names.iter().cloned().zip(0..).collect();
        let class_of = |(line, name): (usize, String)| match known.get(&name) {
            _ if self.names.get(line) == Some(&name) => line as u32,
            Some(&class) => class,
            None => {
                self.names.push(name);
                self.names.len() as u32 - 1
            }
        };
        let classes = names.into_iter().enumerate().map(class_of).collect();
        self.by_folder.insert(folder.to_owned(), self.classes.len());
        self.classes.push(classes);
    }

    /// The class that each id of this label file stands for, by the list nearest above it.
    pub(super) fn classes_for(&self, labels: &Path) -> Option<&[u32]> {
        let nearest =
            labels.ancestors().filter(|_| self.classes.len() > 1).find_map(|folder| self.by_folder.get(folder));
        self.classes.get(nearest.copied().unwrap_or(0)).map(Vec::as_slice)
    }
}

/// The names of the dataset that `root` is a part of, such as its `valid` or `images/val` folder, and whether its
/// rows have keypoints.
fn names_above(root: &Path) -> Option<(Vec<String>, bool)> {
    let is_part = |folder: &&Path| lower_name(folder) == "images" || SplitName::of_word(&lower_name(folder)).is_some();
    let mut above = root.ancestors().take_while(is_part).flat_map(|part| Listing::of(folder_of(part)).files);
    above.find_map(|file| match lower_name(&file).as_str() {
        "data.yaml" | "data.yml" => config::read(&file).ok().map(|config| (config.classes, config.has_keypoints)),
        _ if is_list(&file) => read(&file).ok().map(|names| (names, false)),
        _ => None,
    })
}

/// A list beside the labels that gives one of the configuration's `classes` another number.
pub(super) fn report_disagreement(config: &Path, classes: &[String], drafts: &[Draft], findings: &mut Vec<Finding>) {
    let ids: HashMap<_, _> = classes.iter().enumerate().map(|(id, name)| (name, id)).collect();
    for folder in drafts.iter().map(|draft| folder_of(&draft.source).as_os_str()).collect::<BTreeSet<_>>() {
        let list = Path::new(folder).join("classes.txt");
        let names = read(&list).unwrap_or_default();
        let is_moved = |(own, name): &(usize, &String)| ids.contains_key(*name) && classes.get(*own) != Some(*name);
        if let Some((own, name)) = names.iter().enumerate().find(is_moved) {
            let (shown, id, config) = (quoted(name), ids[name], config.display());
            let message = format!("{shown} is class {own} here, but {id} in {config}, which takes priority");
            let remedy = "list the names in the order that the labels were made with";
            findings.push(Finding::warning("class-renamed", list, message, remedy));
        }
    }
}
