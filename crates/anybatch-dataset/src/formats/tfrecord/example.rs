//! `tf.train.Example`: a map from names to lists of bytes, floats or integers.

use std::collections::HashMap;

use super::wire::{self, Value};

const BYTES: u64 = 1;
pub(super) const FLOATS: u64 = 2;
const INTEGERS: u64 = 3;

/// Each feature's kind of list, and the list. A feature that is absent reads as an empty list of any kind.
pub(super) struct Example<'a>(HashMap<&'a [u8], (u64, &'a [u8])>);

impl<'a> Example<'a> {
    pub(super) fn parse(record: &'a [u8]) -> Option<Self> {
        let mut features = HashMap::new();
        for map in wire::repeated(record, 1)? {
            for entry in wire::repeated(map, 1)? {
                let (name, feature) = (wire::repeated(entry, 1)?.pop(), wire::repeated(entry, 2)?.pop());
                if let Some((kind, Value::Bytes(list @ [_, ..]))) = wire::fields(feature.unwrap_or_default())?.pop() {
                    features.insert(name.unwrap_or_default(), (kind, list));
                }
            }
        }
        Some(Self(features))
    }

    pub(super) fn kind(&self, name: &str) -> Option<u64> {
        self.0.get(name.as_bytes()).map(|&(kind, _)| kind)
    }

    fn list<T>(&self, name: &str, kind: u64, read: impl Fn(&'a [u8]) -> Option<Vec<T>>) -> Result<Vec<T>, String> {
        let Some(&(found, list)) = self.0.get(name.as_bytes()) else { return Ok(Vec::new()) };
        let wanted = ["bytes", "floats", "integers"][kind as usize - 1];
        (found == kind).then(|| read(list)).flatten().ok_or_else(|| format!("`{name}` is not a list of {wanted}"))
    }

    pub(super) fn bytes(&self, name: &str) -> Result<Vec<&'a [u8]>, String> {
        self.list(name, BYTES, |list| wire::repeated(list, 1))
    }

    /// The floats as they are stored, in pieces: one if the list is packed, and else one for each.
    pub(super) fn float_pieces(&self, name: &str) -> Result<Vec<&'a [[u8; 4]]>, String> {
        let whole = |piece: &'a [u8]| piece.len().is_multiple_of(4).then_some(piece.as_chunks().0);
        self.list(name, FLOATS, |list| wire::repeated(list, 1)?.into_iter().map(whole).collect())
    }

    pub(super) fn floats(&self, name: &str) -> Result<Vec<f32>, String> {
        Ok(self.float_pieces(name)?.into_iter().flatten().map(|&bytes| f32::from_le_bytes(bytes)).collect())
    }

    pub(super) fn integers(&self, name: &str) -> Result<Vec<i64>, String> {
        self.list(name, INTEGERS, |list| {
            let mut integers = Vec::new();
            for (_, value) in wire::fields(list)? {
                match value {
                    Value::Integer(integer) => integers.push(integer.cast_signed()),
                    Value::Bytes(mut packed) => {
                        while !packed.is_empty() {
                            integers.push(wire::varint(&mut packed)?.cast_signed());
                        }
                    }
                }
            }
            Some(integers)
        })
    }
}
