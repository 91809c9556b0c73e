//! Flags, as Python's `argparse` and `absl` read them.

use anybatch_run::{Error, Result};

use crate::settings::{Setting, Settings};
use crate::value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Takes {
    One,
    Several,
    /// Alone it is true; `--noflag` is false, and `True` or `False` may follow.
    Switch,
}

/// A flag's spellings, of which the first names its setting.
pub(crate) type Flag = (&'static [&'static str], Takes);

/// A negative number is a value.
pub(crate) fn is_flag(word: &str) -> bool {
    word.starts_with('-') && value::number(word).is_none()
}

/// By a whole spelling, or by a beginning that only one flag has.
fn find<'a>(flags: &'a [Flag], written: &str) -> Option<&'a Flag> {
    let begins = |(spellings, _): &&Flag| written.len() > 2 && spellings.iter().any(|name| name.starts_with(written));
    let only_one = || Some(flags.iter().filter(begins).collect::<Vec<_>>()).filter(|all| all.len() == 1)?.pop();
    flags.iter().find(|(spellings, _)| spellings.contains(&written)).or_else(only_one)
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
        let (written, attached) = word.split_once('=').map_or((word, None), |(name, text)| (name, Some(text)));
        let negated = find(flags, &written.replacen("--no", "--", 1)).filter(|(_, takes)| *takes == Takes::Switch);
        let known = find(flags, written);
        let (name, takes) =
            known.or(negated).map_or((written, Takes::One), |(spellings, takes)| (spellings[0], *takes));
        let mut values: Vec<&str> = attached.into_iter().collect();
        while values.is_empty() || takes == Takes::Several {
            let fits =
                |next: &&str| if takes == Takes::Switch { value::switch(next).is_some() } else { !is_flag(next) };
            let Some(next) = words.next_if(fits) else { break };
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
    refuse_strays(&others).map(|()| settings)
}

pub(crate) fn refuse_strays(words: &[String]) -> Result<()> {
    let refusal = |word| format!("`{word}` belongs to no flag; a dataset and anybatch's own flags go after `--`");
    words.first().map_or(Ok(()), |word| Err(Error::Refused(refusal(word))))
}
