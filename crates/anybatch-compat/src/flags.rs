//! Flags, as Python's `argparse` and `absl` read them.

use anybatch_core::{Error, Result};

use crate::settings::{Setting, Settings};
use crate::value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Takes {
    One,
    Several,
    /// Alone it is true; `--noflag` is false, and `True` or `False` may follow.
    Switch,
}

impl Takes {
    fn accepts(self, word: &str) -> bool {
        if self == Self::Switch { value::switch(word).is_some() } else { !is_flag(word) }
    }
}

/// A flag's spellings, of which the first names its setting.
pub(crate) type Flag = (&'static [&'static str], Takes);

/// A negative number is a value.
pub(crate) fn is_flag(word: &str) -> bool {
    word.starts_with('-') && value::number(word).is_none()
}

/// The flag and the value of `--flag=value`, or the whole word and no value.
pub(crate) fn split_attached(word: &str) -> (&str, Option<&str>) {
    word.split_once('=').map_or((word, None), |(flag, text)| (flag, Some(text)))
}

/// By a whole spelling, or by a beginning that only one flag has.
fn find<'a>(flags: &'a [Flag], written: &str) -> Option<&'a Flag> {
    if let Some(whole) = flags.iter().find(|(spellings, _)| spellings.contains(&written)) {
        return Some(whole);
    }
    let mut begun = flags.iter().filter(|(spellings, _)| spellings.iter().any(|name| name.starts_with(written)));
    match (begun.next(), begun.next()) {
        (Some(only), None) if written.len() > "--".len() => Some(only),
        _ => None,
    }
}

/// The settings, with unknown flags among them, and the words that belong to no flag.
pub(crate) fn read(words: &[String], flags: &[Flag]) -> Result<(Settings, Vec<String>)> {
    let (mut settings, mut others) = (Settings::new(), Vec::new());
    let mut words = words.iter().map(String::as_str).peekable();
    while let Some(word) = words.next() {
        if !is_flag(word) {
            others.push(word.to_owned());
            continue;
        }
        let (written, attached) = split_attached(word);
        let negated = find(flags, &written.replacen("--no", "--", 1)).filter(|(_, takes)| *takes == Takes::Switch);
        let known = find(flags, written);
        let (name, takes) =
            known.or(negated).map_or((written, Takes::One), |(spellings, takes)| (spellings[0], *takes));
        let mut values: Vec<&str> = attached.into_iter().collect();
        while values.is_empty() || takes == Takes::Several {
            let Some(next) = words.next_if(|next| takes.accepts(next)) else { break };
            values.push(next);
        }
        let text = match (takes, &values[..]) {
            (Takes::Switch, []) => known.is_some().to_string(),
            (_, []) if known.is_some() => return Err(Error::Refused(format!("{written} has no value; give it one"))),
            (Takes::Several, _) => value::list(&values),
            _ => values.concat(),
        };
        settings.insert(name.to_owned(), Setting { text, ..Setting::new(&format!("{written} "), &values.join(" ")) });
    }
    Ok((settings, others))
}

/// For a tool that takes nothing but flags.
pub(crate) fn read_all(words: &[String], flags: &[Flag]) -> Result<Settings> {
    let (settings, others) = read(words, flags)?;
    refuse_strays(&others)?;
    Ok(settings)
}

pub(crate) fn refuse_strays(words: &[String]) -> Result<()> {
    let Some(word) = words.first() else { return Ok(()) };
    Err(Error::Refused(format!("`{word}` belongs to no flag; a dataset and anybatch's own flags go after `--`")))
}
