//! Open Images' class descriptions, which turn machine ids such as `/m/01g317` into names.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use super::rows::{self, DELIMITERS};
use crate::io::files::{Listing, has_extension, lower_name};
use crate::io::text::{Decoder, quoted};
use crate::types::Finding;
use crate::types::finding::counted;
use crate::types::paths::folder_of;

fn is_machine_id(name: &str) -> bool {
    name.starts_with("/m/") || name.starts_with("/g/")
}

/// The name of each of `written`, which the `tables` use.
pub(super) fn display_names(written: &[String], tables: &[&Path], findings: &mut Vec<Finding>) -> Vec<String> {
    let ids: Vec<_> = written.iter().filter(|name| is_machine_id(name)).collect();
    let described = if ids.is_empty() { HashMap::new() } else { descriptions(tables, findings) };
    let unnamed: Vec<_> = ids.iter().filter(|id| !described.contains_key(**id)).collect();
    if let Some(first) = unnamed.first() {
        let message = format!("there is no name for {}, such as {}", counted(unnamed.len(), "class id"), quoted(first));
        let remedy = "put Open Images' class-descriptions file beside this one";
        findings.push(Finding::warning("classes-unnamed", tables[0], message, remedy));
    }
    let mut uses = HashMap::<_, usize>::new();
    ids.iter().filter_map(|id| described.get(*id)).for_each(|name| *uses.entry(name).or_default() += 1);
    let display = |id: &String| match described.get(id) {
        // Two ids with one name are two classes.
        Some(name) if uses[name] > 1 => format!("{name} ({id})"),
        name => name.unwrap_or(id).clone(),
    };
    written.iter().map(display).collect()
}

fn descriptions(tables: &[&Path], findings: &mut Vec<Finding>) -> HashMap<String, String> {
    let near = |table: &&Path| {
        let (home, above) = (folder_of(table), folder_of(folder_of(table)));
        [home.to_owned(), above.join("metadata"), above.to_owned()]
    };
    let files: BTreeSet<_> = tables.iter().flat_map(near).flat_map(|folder| Listing::of(&folder).files).collect();
    let mut described = HashMap::new();
    for file in files.iter().filter(|file| has_extension(file, &["csv"]) && lower_name(file).contains("class")) {
        let outcome = DELIMITERS.into_iter().try_for_each(|delimiter| {
            rows::read(file, &Decoder::new([file.as_path()]), delimiter, |row| {
                let (id, name) = (row.field(0), row.field(1));
                if is_machine_id(&id) && !name.is_empty() {
                    described.entry(id.into_owned()).or_insert_with(|| name.into_owned());
                }
                Ok(true)
            })
        });
        findings.extend(outcome.err());
    }
    described
}
