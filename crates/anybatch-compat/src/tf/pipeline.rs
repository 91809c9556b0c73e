//! A pipeline config's fields, by dotted name. A field that is repeated becomes a list, and an empty block has no text.

use std::collections::BTreeMap;
use std::path::Path;

use anybatch_core::Result;
use anybatch_dataset::pbtxt::{Token, tokens};

use crate::settings::{Setting, Settings, dotted, read_config, refusal_at};
use crate::value;

pub(super) fn read(file: &Path) -> Result<Settings> {
    let tokens =
        tokens(&read_config(file)?).map_err(|(line, why)| refusal_at(file, line, format!("{why}; correct it")))?;
    // Each field's first line and its values; and the line and name of each block that is not yet closed.
    let mut fields = BTreeMap::<String, (u32, Vec<&str>)>::new();
    let mut open = Vec::<(u32, &str)>::new();
    let mut rest = &tokens[..];
    let is_name =
        |word: &str| word.starts_with(char::is_alphabetic) && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    while let [(line, first), ..] = rest {
        let named = |name| {
            let blocks: Vec<_> = open.iter().map(|(_, block)| *block).collect();
            dotted(&blocks, name).map_err(|why| refusal_at(file, line, why))
        };
        rest = match rest {
            [(_, Token::Word(name)), (_, Token::Open), (_, Token::Close), rest @ ..] if is_name(name) => {
                fields.entry(named(name)?).or_insert((*line, Vec::new()));
                rest
            }
            [(_, Token::Word(name)), (_, Token::Open), rest @ ..] if is_name(name) => {
                named(name)?;
                open.push((*line, name));
                rest
            }
            [(_, Token::Word(name)), (_, Token::Word(text)), rest @ ..] if is_name(name) => {
                fields.entry(named(name)?).or_insert((*line, Vec::new())).1.push(text);
                rest
            }
            [(_, Token::Close), rest @ ..] if !open.is_empty() => {
                open.pop();
                rest
            }
            _ => {
                let found = match first {
                    Token::Word(word) => Setting::new("", word).shown,
                    Token::Open => "{".into(),
                    Token::Close => "}".into(),
                };
                return Err(refusal_at(
                    file,
                    line,
                    format!("`{found}` is out of place; write `name: value` or `name {{ }}`"),
                ));
            }
        };
    }
    if let Some((line, block)) = open.last() {
        return Err(refusal_at(file, line, format!("`{block}` is not closed; add its `}}`")));
    }
    let setting = |(name, (line, values)): (String, (u32, Vec<&str>))| {
        let text = if values.len() > 1 { value::list(values) } else { values.concat() };
        (name.clone(), Setting::in_file(&name, &text, file, line as usize))
    };
    Ok(fields.into_iter().map(setting).collect())
}
