//! Label maps, in protobuf's text or binary form.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use prost::Message;

use crate::io::files::{Listing, has_extension, lower_name};
use crate::io::pbtxt::{Failure, Token, tokens};
use crate::io::text::{self, quoted};
use crate::types::Finding;
use crate::types::paths::folder_of;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Item {
    pub(super) name: String,
    display_name: Option<String>,
}

impl Item {
    pub(super) fn named(name: String) -> Self {
        Self { name, display_name: None }
    }

    /// COCO's and Open Images' maps have machine ids, such as `/m/01g317`, for names.
    pub(super) fn class_name(&self) -> &str {
        self.display_name.as_ref().filter(|_| self.name.is_empty() || self.name.starts_with('/')).unwrap_or(&self.name)
    }

    pub(super) fn is_called(&self, text: &str) -> bool {
        self.name == text || self.display_name.as_deref() == Some(text)
    }
}

/// By id. Of items with one id, the first counts, as in TensorFlow.
pub(super) type LabelMap = BTreeMap<i64, Item>;

/// The map in the shards' folder; or else one in the folder above, unless it knows none of the records' `texts`.
pub(super) fn near(
    own: &Path,
    texts: &BTreeSet<&str>,
    findings: &mut Vec<Finding>,
) -> Result<Option<LabelMap>, Finding> {
    let maps_in = |folder: &Path| Listing::of(folder).files.into_iter().filter(|file| is_map(file)).collect::<Vec<_>>();
    let mut nearest = [own, folder_of(own)].into_iter().map(|folder| (folder, maps_in(folder)));
    let Some((folder, files)) = nearest.find(|(_, files)| !files.is_empty()) else { return Ok(None) };
    let mut maps = files.iter().map(|file| read(file)).collect::<Result<Vec<_>, _>>()?;
    maps.dedup();
    if maps.len() > 1 {
        let message =
            format!("there are {} different label maps, so the class names come from the records", maps.len());
        findings.push(Finding::warning(
            "labels-unused",
            folder,
            message,
            "keep only the correct label map beside the shards",
        ));
        return Ok(None);
    }
    let map = maps.remove(0);
    if folder != own {
        if !texts.is_empty() && !map.values().any(|item| texts.iter().any(|text| item.is_called(text))) {
            return Ok(None);
        }
        let message =
            "there is no label map beside the shards, so the class names come from this one in the parent folder";
        findings.push(Finding::warning(
            "path-relocated",
            &files[0],
            message,
            "put the correct label map beside the shards",
        ));
    }
    Ok(Some(map))
}

/// Graphs and pipeline configurations end in `.pbtxt` too, and Windows' editors add `.txt`.
fn is_map(file: &Path) -> bool {
    let has_block = |block: &str| text::peek(file).replace(' ', "").contains(block);
    if has_extension(file, &["pbtxt"]) {
        !has_block("node{") && !has_block("model{")
    } else {
        has_extension(file, &["txt"]) && lower_name(file).contains("map") && has_block("item{")
    }
}

fn read(file: &Path) -> Result<LabelMap, Finding> {
    let remedy = "write each class as item { id: 1 name: 'cat' }";
    let from_text = text::read(file).and_then(|text| {
        parse_text(&text).map_err(|(line, message)| Finding::error("bad-config", file, message, remedy).at(line))
    });
    let items =
        from_text.or_else(|error| std::fs::read(file).ok().and_then(|bytes| parse_binary(&bytes)).ok_or(error))?;
    let mut map = LabelMap::new();
    for (id, item) in items.into_iter().filter(|(id, item)| *id != 0 || !item.is_called("background")) {
        map.entry(id).or_insert(if item.class_name().is_empty() { Item::named(id.to_string()) } else { item });
    }
    Ok(map)
}

/// A label map's class names, by id.
pub fn class_names_by_id(file: &Path) -> Result<BTreeMap<i64, String>, Finding> {
    Ok(read(file)?.into_iter().map(|(id, item)| (id, item.class_name().to_owned())).collect())
}

#[derive(Message)]
struct BinaryMap {
    #[prost(message, repeated, tag = 1)]
    items: Vec<BinaryItem>,
}

#[derive(Message)]
struct BinaryItem {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(int64, optional, tag = 2)]
    id: Option<i64>,
    #[prost(string, optional, tag = 3)]
    display_name: Option<String>,
}

fn parse_binary(bytes: &[u8]) -> Option<Vec<(i64, Item)>> {
    let item = |BinaryItem { name, id, display_name }| Some((id?, Item { name, display_name }));
    BinaryMap::decode(bytes).ok().filter(|map| !map.items.is_empty())?.items.into_iter().map(item).collect()
}

fn parse_text(text: &str) -> Result<Vec<(i64, Item)>, Failure> {
    let tokens = tokens(text)?;
    let (mut items, mut rest, mut depth) = (Vec::new(), &tokens[..], 0);
    let (mut id, mut item) = (None, Item::default());
    while let [(line, _), ..] = *rest {
        rest = match rest {
            [(_, Token::Word(block)), (_, Token::Open), rest @ ..] if depth > 0 || block == "item" => {
                depth += 1;
                rest
            }
            [(_, Token::Close), rest @ ..] if depth > 0 => {
                depth -= 1;
                if depth == 0 {
                    items.push((id.take().ok_or((line, "an item has no `id`".to_owned()))?, std::mem::take(&mut item)));
                }
                rest
            }
            // Deeper blocks, such as keypoints, have ids of their own.
            [(_, Token::Word(key)), (_, Token::Word(value)), rest @ ..] if depth > 0 => {
                match (depth, key.as_str()) {
                    (1, "id") => id = Some(value.parse().map_err(|_| (line, format!("the id is {}", quoted(value))))?),
                    (1, "name") => item.name.clone_from(value),
                    (1, "display_name") => item.display_name = Some(value.clone()),
                    _ => {}
                }
                rest
            }
            _ => {
                let found = text.lines().nth(line as usize - 1).unwrap_or_default();
                return Err((line, format!("{} is not part of a label map", quoted(found.trim()))));
            }
        };
    }
    match tokens.last() {
        Some(&(line, _)) if depth > 0 => Err((line, "the last item is not closed".into())),
        None => Err((1, "the label map is empty".into())),
        _ => Ok(items),
    }
}
