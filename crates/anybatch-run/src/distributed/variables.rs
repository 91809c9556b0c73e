//! The environment variables that launchers set.

use anybatch_core::{Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Variables<'a>(pub(super) &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// An empty variable counts as unset.
    pub(super) fn text(self, name: &str) -> Option<String> {
        (self.0)(name).filter(|text| !text.is_empty())
    }

    pub(super) fn number(self, name: &str) -> Result<Option<usize>> {
        let refuse = |text| Error::Refused(format!("{name} is `{text}`, and not a number; correct it, or unset it"));
        self.text(name).map(|text| text.trim().parse().map_err(|_| refuse(text))).transpose()
    }

    pub(super) fn required(self, name: &str) -> Result<usize> {
        self.number(name)?.ok_or_else(|| Error::Refused(format!("{name} is not set; leave it to the launcher")))
    }
}
