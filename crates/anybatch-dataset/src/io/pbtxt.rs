//! The words of protobuf's text form, which label maps and TensorFlow's pipeline configurations are written in.

use std::path::Path;

use crate::io::text::{self, quoted};
use crate::types::Finding;

/// A text file in any of the encodings that label files come in, with `\n` line ends.
pub fn read_text(path: &Path) -> Result<String, Finding> {
    text::read(path)
}

#[derive(Debug, PartialEq)]
pub enum Token {
    Open,
    Close,
    /// A name, or a value: a string without its quotes, or a whole list with its brackets.
    Word(String),
}

/// A line, and what is wrong on it.
pub type Failure = (u32, String);

/// Each with its line. Colons, commas and semicolons only separate them.
pub fn tokens(text: &str) -> Result<Vec<(u32, Token)>, Failure> {
    let (mut tokens, mut lines) = (Vec::new(), text::lines(text));
    while let Some((mut line, mut rest)) = lines.next() {
        let is_gap = |c: char| c.is_whitespace() || ":,;".contains(c);
        while let Some(first) = rest.chars().next().filter(|&first| first != '#') {
            let mut length = first.len_utf8();
            match first {
                '{' | '<' => tokens.push((line, Token::Open)),
                '}' | '>' => tokens.push((line, Token::Close)),
                '"' | '\'' => {
                    let unclosed =
                        || (line, format!("the quote in {} is not closed, or has a bad escape", quoted(rest)));
                    let (word, inside) = unquoted(&rest.as_bytes()[1..], first as u8).ok_or_else(unclosed)?;
                    tokens.push((line, Token::Word(word)));
                    length = inside + 2;
                }
                '[' => {
                    let (start, mut list) = (line, String::new());
                    while !rest.contains(']') {
                        list.push_str(rest.split('#').next().unwrap_or(rest));
                        (line, rest) = lines.next().ok_or((start, "the list is not closed".to_owned()))?;
                    }
                    length = rest.find(']').unwrap_or(0) + 1;
                    tokens.push((start, Token::Word(list + &rest[..length])));
                }
                _ if is_gap(first) => {}
                _ => {
                    length = rest.find(|c: char| is_gap(c) || "{}<>#\"'".contains(c)).unwrap_or(rest.len());
                    tokens.push((line, Token::Word(rest[..length].to_owned())));
                }
            }
            rest = &rest[length..];
        }
    }
    Ok(tokens)
}

fn hexadecimal(digits: &[u8]) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// The string up to `quote`, and the bytes that it took. Protobuf writes what is not ASCII as octal escapes.
fn unquoted(text: &[u8], quote: u8) -> Option<(String, usize)> {
    let (mut bytes, mut rest) = (Vec::new(), text);
    loop {
        let (byte, length) = match *rest {
            [byte, ..] if byte == quote => {
                return Some((String::from_utf8_lossy(&bytes).into(), text.len() - rest.len()));
            }
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', ..] => {
                ((high & 7) << 6 | (middle & 7) << 3 | low & 7, 4)
            }
            [b'\\', b'x', high, low, ..] => (hexadecimal(&[high, low])? as u8, 4),
            [b'\\', b'u', ..] => {
                bytes.extend(char::from_u32(hexadecimal(rest.get(2..6)?)?)?.to_string().bytes());
                rest = &rest[6..];
                continue;
            }
            [b'\\', byte, ..] => (byte, 2),
            [byte, ..] => (byte, 1),
            [] => return None,
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}
