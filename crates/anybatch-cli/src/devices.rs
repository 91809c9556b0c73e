//! `--devices`, as people write it.

use anybatch_run::{Error, Result};

/// PyTorch's name for the one device that `words` choose, if they choose any.
pub(crate) fn one_device(words: &[String]) -> Result<Option<String>> {
    let words: Vec<_> = words.iter().flat_map(|word| word.split([',', ' '])).filter(|word| !word.is_empty()).collect();
    let several = || {
        Error::Refused(format!("--devices {}: this release trains on one device; name one, such as 0", words.join(" ")))
    };
    let word = match words[..] {
        [] => return Ok(None),
        [word] => word.to_ascii_lowercase(),
        _ => return Err(several()),
    };
    match (word.as_str(), word.trim_start_matches("cuda:").parse::<u8>()) {
        ("all", _) => Err(several()),
        ("cpu" | "cpu:0", _) => Ok(Some("cpu".into())),
        ("cuda", _) => Ok(Some("cuda:0".into())),
        (_, Ok(index @ ..=127)) => Ok(Some(format!("cuda:{index}"))),
        _ => Err(Error::Refused(format!("--devices {word} names no device; give a GPU's index, such as 0, or cpu"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_is_a_gpu_and_never_a_count() {
        let parse = |text: &str| one_device(&[text.to_owned()]).map_err(|error| error.to_string());
        assert_eq!(parse("2"), Ok(Some("cuda:2".into())));
        assert_eq!(parse("CUDA:1"), Ok(Some("cuda:1".into())));
        assert_eq!(parse("cpu"), Ok(Some("cpu".into())));
        assert!(parse("0,1").unwrap_err().contains("one device"));
        assert!(parse("gpu").unwrap_err().contains("names no device"));
    }
}
