//! Lists of class names, one per line. labelImg writes one into every folder, each in the order that it met the
//! classes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::columns::Columns;
use super::config::{self, Numbered};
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

/// The dataset's class for each id and each name that rows may use.
#[derive(Default)]
pub(super) struct ClassList {
    ids: BTreeMap<u32, u32>,
    names: HashMap<String, u32>,
}

impl ClassList {
    pub(super) fn by_id(&self, id: u32) -> Option<u32> {
        self.ids.get(&id).copied()
    }

    pub(super) fn by_name(&self, name: &str) -> Option<u32> {
        self.names.get(name).copied()
    }

    /// Reads after "the known".
    pub(super) fn describe_ids(&self) -> String {
        let ids: Vec<_> = self.ids.keys().collect();
        match ids[..] {
            [first, .., last] if (last - first) as usize >= ids.len() => {
                let shown: Vec<_> = ids.iter().take(10).map(ToString::to_string).collect();
                format!("numbers, {}{}", shown.join(", "), if ids.len() > shown.len() { ", ..." } else { "" })
            }
            _ => format!("range, {} to {}", ids[0], ids[ids.len() - 1]),
        }
    }
}

/// All of a dataset's lists, joined by name.
#[derive(Default)]
pub(super) struct Lists {
    pub(super) names: Vec<String>,
    /// The first list is the one nearest the top, and serves where no other does.
    classes: Vec<ClassList>,
    by_folder: HashMap<PathBuf, usize>,
    /// By the `data.yaml` that the names are from, if they are.
    pub(super) columns: Option<Columns>,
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
            lists.add(folder_of(file), (0..).zip(names).collect());
        }
        if lists.names.is_empty()
            && let Some((names, columns)) = names_above(root)
        {
            lists.add(root, names);
            lists.columns = columns;
        }
        Ok(lists)
    }

    /// `names` come with the ids that the rows in `folder` use.
    pub(super) fn add(&mut self, folder: &Path, names: Numbered) {
        if names.is_empty() || self.by_folder.contains_key(folder) {
            return;
        }
        let known: HashMap<String, u32> = self.names.iter().cloned().zip(0..).collect();
        let mut list = ClassList::default();
        for (place, (id, name)) in names.into_iter().enumerate() {
            let class = match known.get(&name) {
                _ if self.names.get(place) == Some(&name) => place as u32,
                Some(&class) => class,
                None => {
                    self.names.push(name.clone());
                    self.names.len() as u32 - 1
                }
            };
            list.ids.insert(id, class);
            list.names.entry(name).or_insert(class);
        }
        self.by_folder.insert(folder.to_owned(), self.classes.len());
        self.classes.push(list);
    }

    /// The list nearest above this label file.
    pub(super) fn classes_for(&self, labels: &Path) -> Option<&ClassList> {
        let nearest =
            labels.ancestors().filter(|_| self.classes.len() > 1).find_map(|folder| self.by_folder.get(folder));
        self.classes.get(nearest.copied().unwrap_or(0))
    }
}

/// The names of the dataset that `root` is a part of, such as its `valid` or `images/val` folder, and what it
/// says of its columns.
fn names_above(root: &Path) -> Option<(Numbered, Option<Columns>)> {
    let is_part = |folder: &&Path| lower_name(folder) == "images" || SplitName::of_word(&lower_name(folder)).is_some();
    let mut above = root.ancestors().take_while(is_part).flat_map(|part| Listing::of(folder_of(part)).files);
    above.find_map(|file| match lower_name(&file).as_str() {
        "data.yaml" | "data.yml" => {
            config::read(&file, &mut Vec::new()).ok().map(|config| (config.classes, config.columns))
        }
        _ if is_list(&file) => read(&file).ok().map(|names| ((0..).zip(names).collect(), None)),
        _ => None,
    })
}

/// A list beside the labels that gives one of the configuration's `classes` another number.
pub(super) fn report_disagreement(
    config: &Path,
    classes: &[(u32, String)],
    drafts: &[Draft],
    findings: &mut Vec<Finding>,
) {
    let ids: HashMap<_, _> = classes.iter().map(|(id, name)| (name, id)).collect();
    let by_id: HashMap<_, _> = classes.iter().map(|(id, name)| (*id as usize, name)).collect();
    for folder in drafts.iter().map(|draft| folder_of(&draft.source).as_os_str()).collect::<BTreeSet<_>>() {
        let list = Path::new(folder).join("classes.txt");
        let names = read(&list).unwrap_or_default();
        let is_moved = |(own, name): &(usize, &String)| ids.contains_key(*name) && by_id.get(own) != Some(name);
        if let Some((own, name)) = names.iter().enumerate().find(is_moved) {
            let (shown, id, config) = (quoted(name), ids[name], config.display());
            let message = format!("{shown} is class {own} here, but {id} in {config}, which takes priority");
            let remedy = "list the names in the order that the labels were made with";
            findings.push(Finding::warning("class-renamed", list, message, remedy));
        }
    }
}
