//! What the user should know about a translation.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoteKind {
    /// The run will not do quite what the tool did.
    Differs,
    /// The setting is followed, in a way that the command does not make plain.
    Translated,
    /// The setting has no work left to do.
    Unneeded,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    pub kind: NoteKind,
    /// As the tool spells them. `NAME.*` stands for a whole section of a config.
    pub settings: Vec<String>,
    pub text: String,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.kind == NoteKind::Unneeded { "no longer needed; " } else { "" };
        write!(f, "{}: {verdict}{}", self.settings.join(", "), self.text)
    }
}
