//! A setting's value stays text until it is used. These read it as Python, YAML and protobuf spell it.

pub(crate) fn unquoted(text: &str) -> &str {
    let text = text.trim();
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

/// A shell leaves the `~` of `--data=~/x` for the program to expand.
pub(crate) fn with_home(path: &str) -> String {
    let expanded = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    expanded.map_or_else(|| path.to_owned(), |path| path.display().to_string())
}

pub(crate) fn is_nothing(text: &str) -> bool {
    ["", "none", "null", "~"].contains(&unquoted(text).to_lowercase().as_str())
}

/// Finite. Python and YAML allow `270_000`.
pub(crate) fn number(text: &str) -> Option<f64> {
    unquoted(text).replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
}

pub(crate) fn count(text: &str) -> Option<u32> {
    number(text).filter(|number| number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(number)).map(|n| n as u32)
}

pub(crate) fn switch(text: &str) -> Option<bool> {
    match unquoted(text).to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn inside_brackets(text: &str) -> Option<&str> {
    [('[', ']'), ('(', ')')].into_iter().find_map(|(open, close)| text.trim().strip_prefix(open)?.strip_suffix(close))
}

pub(crate) fn is_list(text: &str) -> bool {
    inside_brackets(text).is_some()
}

/// The items of `[a, b]`, `(a, b,)` or `a,b`. Anything else is one item.
pub(crate) fn items(text: &str) -> Vec<&str> {
    let (mut depth, mut quote) = (0_i64, None);
    let ends_an_item = |letter: char| {
        match (quote, letter) {
            (Some(open), _) if open == letter => quote = None,
            (None, '"' | '\'') => quote = Some(letter),
            (None, '[' | '(') => depth += 1,
            (None, ']' | ')') => depth -= 1,
            _ => {}
        }
        letter == ',' && depth == 0 && quote.is_none()
    };
    let items = inside_brackets(text).unwrap_or(text).split(ends_an_item);
    items.filter(|item| !item.trim().is_empty()).map(unquoted).collect()
}

/// The text that [`items`] takes apart again.
pub(crate) fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let written = |item: &str| match item {
        _ if is_list(item) || !item.contains([',', '\'', '"', '[', ']', '(', ')']) => item.to_owned(),
        _ if item.contains('"') => format!("'{item}'"),
        _ => format!("\"{item}\""),
    };
    format!("[{}]", items.into_iter().map(|item| written(item.as_ref())).collect::<Vec<_>>().join(", "))
}

/// As far as a float32, which protobuf stores, can tell.
pub(crate) fn are_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-6 * a.abs().max(b.abs())
}

/// Whether `text` is another spelling of `wanted`.
pub(crate) fn means(text: &str, wanted: &str) -> bool {
    if is_list(wanted) {
        let (found, wanted) = (items(text), items(wanted));
        return found.len() == wanted.len() && found.iter().zip(wanted).all(|(found, wanted)| means(found, wanted));
    }
    unquoted(text) == wanted
        || (is_nothing(text) && is_nothing(wanted))
        || number(text).zip(number(wanted)).is_some_and(|(a, b)| are_close(a, b))
        || switch(text).is_some_and(|found| switch(wanted) == Some(found))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_in_each_spelling() {
        assert_eq!(items("(640, 672,)"), ["640", "672"]);
        assert_eq!(items("0,1"), ["0", "1"]);
        assert_eq!(items("[[1, 2], ('a,b',)]"), ["[1, 2]", "('a,b',)"]);
        assert!(items("()").is_empty());
        let awkward = ["a,b", "it's", "train-0[0-4]", "[1, 2]"];
        assert_eq!(items(&list(awkward)), awkward);
    }

    #[test]
    fn spellings_of_one_value_agree() {
        assert!(means("([0.5, 1, 2],)", "[[0.5, 1.0, 2.0]]") && means("null", "") && means("false", "False"));
        assert!(!means("[[0.5, 1]]", "[[0.5, 1.0, 2.0]]") && !means("0.1", "0") && !means("GN", ""));
    }
}
