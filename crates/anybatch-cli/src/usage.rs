//! What to add to clap's complaint, for the mistakes that other tools' habits lead to.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};

pub(crate) fn tip(usage: &clap::Error, arguments: &[OsString]) -> Option<String> {
    let (ErrorKind::UnknownArgument, Some(ContextValue::String(stray))) =
        (usage.kind(), usage.get(ContextKind::InvalidArg))
    else {
        return None;
    };
    if stray.starts_with('-') || arguments.first().is_none_or(|command| command != "train") {
        None
    } else if arguments.windows(2).any(|pair| pair[0] == "--resume" && pair[1] == **stray) {
        Some(format!("--resume takes no value; write `anybatch train {stray} --resume`"))
    } else {
        stray
            .contains('=')
            .then(|| "for Ultralytics' KEY=VALUE arguments, write `anybatch compat yolo train ...`".into())
    }
}

/// For a program, which has no use for the usage line.
pub(crate) fn in_one_message(usage: &clap::Error) -> String {
    let text = usage.to_string();
    let complaint = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    match usage.get(ContextKind::SuggestedArg) {
        Some(similar) => format!("{complaint}; did you mean {similar}?"),
        None => complaint.to_owned(),
    }
}
