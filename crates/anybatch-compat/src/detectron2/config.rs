//! A config, over the chain of those that `_BASE_` names.

use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};

use super::zoo;
use crate::settings::Settings;
use crate::{value, yaml};

const LONGEST_CHAIN: usize = 32;

/// The settings; and the file's name, if the chain ends in a missing one whose settings are known.
pub(super) fn read(first: &Path) -> Result<(Settings, Option<String>)> {
    if first.extension().is_some_and(|extension| extension == "py") {
        return Err(Error::Refused(format!("{} is Python, which is never run; give a YAML config", first.display())));
    }
    let mut settings = Settings::new();
    let mut file = first.to_owned();
    let mut chain = Vec::<PathBuf>::new();
    // What a refusal begins with: the place of the `_BASE_` that names `file`, if one does.
    let mut named_at = String::new();
    loop {
        let refuse = |why: &str| Error::Refused(format!("{named_at}{} {why}", file.display()));
        let Ok(real) = file.canonicalize() else {
            let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let mut known = zoo::config(&file).ok_or_else(|| refuse(zoo::WITHOUT_A_FILE))?;
            known.extend(settings);
            return Ok((known, Some(name)));
        };
        if chain.contains(&real) {
            return Err(refuse("is its own base; remove one _BASE_"));
        } else if chain.len() == LONGEST_CHAIN {
            return Err(refuse(&format!("is more than {LONGEST_CHAIN} _BASE_ files deep; merge some of the files")));
        }
        chain.push(real);
        let mut below = yaml::read(&file)?;
        let base = below.remove("_BASE_");
        below.extend(settings);
        settings = below;
        let Some(base) = base else { return Ok((settings, None)) };
        named_at = format!("{}: the base ", base.place.unwrap_or_default());
        file = file.with_file_name(value::with_home(&base.text.replace('\\', "/")));
    }
}
