//! `tf.train.Example`: a map from names to lists of bytes, floats or integers.
//!
//! Bytes are slices of the record, not copies. That tells where in its shard an image lies.

use std::collections::HashMap;

use prost::bytes::Bytes;
use prost::{Message, Oneof};

/// A feature that is absent reads as an empty list of any kind.
#[derive(Message)]
pub(super) struct Example {
    #[prost(message, required, tag = 1)]
    features: Features,
}

#[derive(Message)]
struct Features {
    #[prost(map = "string, message", tag = 1)]
    by_name: HashMap<String, Feature>,
}

#[derive(Message, PartialEq)]
struct Feature {
    #[prost(oneof = "List", tags = "1, 2, 3")]
    list: Option<List>,
}

#[derive(Oneof, PartialEq)]
enum List {
    #[prost(message, tag = 1)]
    Bytes(BytesList),
    /// Not yet decoded: float masks are objects × height × width, and a copy takes ten times as long as reading them.
    #[prost(bytes = "bytes", tag = 2)]
    Floats(Bytes),
    #[prost(message, tag = 3)]
    Integers(IntegerList),
}

/// Packed floats have this form too.
#[derive(Message, PartialEq)]
struct BytesList {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    values: Vec<Bytes>,
}

#[derive(Message)]
struct FloatList {
    #[prost(float, repeated, tag = 1)]
    values: Vec<f32>,
}

#[derive(Message, PartialEq)]
struct IntegerList {
    #[prost(int64, repeated, tag = 1)]
    values: Vec<i64>,
}

impl Example {
    pub(super) fn parse(record: &Bytes) -> Option<Self> {
        Self::decode(record.clone()).ok()
    }

    fn list(&self, name: &str) -> Option<&List> {
        self.features.by_name.get(name)?.list.as_ref().filter(|list| match list {
            List::Bytes(list) => !list.values.is_empty(),
            List::Floats(list) => !list.is_empty(),
            List::Integers(list) => !list.values.is_empty(),
        })
    }

    pub(super) fn has_floats(&self, name: &str) -> bool {
        matches!(self.list(name), Some(List::Floats(_)))
    }

    pub(super) fn bytes(&self, name: &str) -> Result<Vec<&[u8]>, String> {
        match self.list(name) {
            None => Ok(Vec::new()),
            Some(List::Bytes(list)) => Ok(list.values.iter().map(|value| &value[..]).collect()),
            Some(_) => Err(format!("`{name}` is not a list of bytes")),
        }
    }

    /// The floats in little-endian order, in pieces of whole floats.
    pub(super) fn float_pieces(&self, name: &str) -> Result<Vec<Bytes>, String> {
        let packed = |list: &Bytes| Some(BytesList::decode(list.clone()).ok()?.values);
        let unpacked = |list: &Bytes| {
            Some(vec![FloatList::decode(list.clone()).ok()?.values.into_iter().flat_map(f32::to_le_bytes).collect()])
        };
        let pieces = match self.list(name) {
            None => Some(Vec::new()),
            Some(List::Floats(list)) => packed(list).or_else(|| unpacked(list)),
            Some(_) => None,
        };
        let are_whole = |pieces: &Vec<Bytes>| pieces.iter().all(|piece| piece.len().is_multiple_of(4));
        pieces.filter(are_whole).ok_or_else(|| format!("`{name}` is not a list of floats"))
    }

    pub(super) fn floats(&self, name: &str) -> Result<Vec<f32>, String> {
        let pieces = self.float_pieces(name)?;
        Ok(pieces.iter().flat_map(|piece| piece.as_chunks().0).map(|&bytes| f32::from_le_bytes(bytes)).collect())
    }

    pub(super) fn integers(&self, name: &str) -> Result<Vec<i64>, String> {
        match self.list(name) {
            None => Ok(Vec::new()),
            Some(List::Integers(list)) => Ok(list.values.clone()),
            Some(_) => Err(format!("`{name}` is not a list of integers")),
        }
    }
}
