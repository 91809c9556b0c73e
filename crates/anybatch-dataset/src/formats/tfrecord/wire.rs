//! Protobuf's wire format, borrowed from the message.
//!
//! A generated decoder would copy each value out. Borrowing tells where in its shard an image lies, and spares a
//! second copy of float masks, which are objects × height × width.

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Integer(u64),
    /// A length-delimited field, or the bytes of a fixed-width one.
    Bytes(&'a [u8]),
}

pub(super) fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some(bytes.split_off(..=last)?.iter().rev().fold(0, |value, digit| value << 7 | u64::from(digit & 0x7F)))
}

/// Each field's number and value; `None` if the message is malformed.
pub(super) fn fields(mut message: &[u8]) -> Option<Vec<(u64, Value<'_>)>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let value = match tag & 7 {
            0 => Value::Integer(varint(&mut message)?),
            1 => Value::Bytes(message.split_off(..8)?),
            2 => {
                let length = varint(&mut message)?.try_into().ok()?;
                Value::Bytes(message.split_off(..length)?)
            }
            5 => Value::Bytes(message.split_off(..4)?),
            _ => return None,
        };
        fields.push((tag >> 3, value));
    }
    Some(fields)
}

/// The bytes of every field with this number.
pub(super) fn repeated(message: &[u8], number: u64) -> Option<Vec<&[u8]>> {
    let numbered = fields(message)?.into_iter().filter(|(found, _)| *found == number);
    numbered.map(|(_, value)| if let Value::Bytes(bytes) = value { Some(bytes) } else { None }).collect()
}
