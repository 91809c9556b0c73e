//! A YAML file's settings. It is read as events, so no tag can build an object, and every key has its line.

use std::collections::HashMap;
use std::path::Path;

use anybatch_core::{Error, Result};
use serde_saphyr::granit_parser::{Event, Parser, Tag};

use crate::settings::{DEEPEST_NESTING, Setting, Settings, dotted, read_config, refusal_at};
use crate::value;

/// The most text that anchors and aliases may copy. Aliases of aliases grow exponentially.
const MOST_COPIED: usize = 4 << 20;

#[derive(Clone)]
enum Node {
    /// A scalar, or a list as `value::list` writes it.
    Text(String),
    /// Those of inner maps too, by dotted name.
    Map(Vec<Entry>),
}

#[derive(Clone)]
struct Entry {
    name: String,
    text: String,
    line: usize,
}

struct Reader<'a> {
    file: &'a Path,
    events: std::vec::IntoIter<(Event<'a>, usize)>,
    line: usize,
    anchors: HashMap<usize, Node>,
    copied: usize,
}

pub(crate) fn read(file: &Path) -> Result<Settings> {
    let text = read_config(file)?;
    let mut events = Vec::new();
    for event in Parser::new_from_str(&text) {
        let (event, span) = event
            .map_err(|error| refusal_at(file, error.marker().line(), format!("{}; correct the YAML", error.info())))?;
        if event.is_node() || matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
            events.push((event, span.start.line()));
        }
    }
    let mut reader = Reader { file, events: events.into_iter(), line: 1, anchors: HashMap::new(), copied: 0 };
    let Some(Node::Map(entries)) = reader.node(0)? else {
        return Err(refusal_at(file, 1, "this file has no `KEY: value` lines; give a config"));
    };
    if reader.node(0)?.is_some_and(|node| !matches!(node, Node::Text(text) if value::is_nothing(&text))) {
        return Err(reader.refusal("a second YAML document ends here; keep one document per file"));
    }
    Ok(entries
        .into_iter()
        .map(|Entry { name, text, line }| (name.clone(), Setting::in_file(&name, &text, file, line)))
        .collect())
}

impl Reader<'_> {
    fn refusal(&self, why: &str) -> Error {
        refusal_at(self.file, self.line, why)
    }

    /// `None` at the end of a list, a map or the file.
    fn node(&mut self, depth: usize) -> Result<Option<Node>> {
        let Some((event, line)) = self.events.next() else { return Ok(None) };
        self.line = line;
        // Detectron2 dumps its tuples with this tag, which only marks a list.
        let is_data = |tag: &Tag| tag.is_yaml_core_schema() || tag.suffix().ends_with("python/tuple");
        if let Some(tag) = event.tag().filter(|tag| !is_data(tag)) {
            return Err(
                self.refusal(&format!("the tag {} is never run; write the value that it gives", tag.original()))
            );
        }
        if depth > DEEPEST_NESTING {
            return Err(self.refusal("this is nested too deeply to be a setting"));
        }
        let node = match &event {
            Event::Scalar { value, .. } => Node::Text(value.to_string()),
            Event::SequenceStart { .. } => self.list(depth + 1)?,
            Event::MappingStart { .. } => self.map(depth + 1)?,
            Event::Alias { anchor_id, .. } => {
                let node = self.anchors.get(anchor_id).cloned();
                self.counted(
                    node.ok_or_else(|| self.refusal("this alias is inside its own anchor; replace it with its value"))?,
                )?
            }
            _ => return Ok(None),
        };
        if let Some(anchor) = event.anchor_id() {
            let copy = self.counted(node.clone())?;
            self.anchors.insert(anchor, copy);
        }
        Ok(Some(node))
    }

    fn counted(&mut self, copy: Node) -> Result<Node> {
        self.copied += match &copy {
            Node::Text(text) => text.len(),
            Node::Map(entries) => {
                entries.iter().map(|entry| size_of::<Entry>() + entry.name.len() + entry.text.len()).sum()
            }
        };
        if self.copied > MOST_COPIED {
            Err(self.refusal("the aliases expand to too much text; replace them with their values"))
        } else {
            Ok(copy)
        }
    }

    fn list(&mut self, depth: usize) -> Result<Node> {
        let mut items = Vec::new();
        while let Some(item) = self.node(depth)? {
            let Node::Text(text) = item else { return Err(self.refusal("no setting is a list of maps; remove it")) };
            items.push(text);
        }
        Ok(Node::Text(value::list(items)))
    }

    fn map(&mut self, depth: usize) -> Result<Node> {
        let (mut merged, mut entries, mut lines) = (Vec::new(), Vec::new(), HashMap::new());
        while let Some(key) = self.node(depth)? {
            let line = self.line;
            let Node::Text(key) = key else { return Err(self.refusal("a map cannot be a key; correct the YAML")) };
            let refuse = |why: &str| refusal_at(self.file, line, why);
            // Python keeps the last, and so loses a whole section that is written twice.
            if let Some(first) = lines.insert(key.clone(), line) {
                return Err(refuse(&format!("`{key}` is also on line {first}; merge the two")));
            }
            match self.node(depth)? {
                Some(Node::Map(inner)) if key == "<<" => merged = inner,
                Some(Node::Map(inner)) => {
                    for entry in inner {
                        entries.push(Entry { name: dotted(&[&key], &entry.name).map_err(refuse)?, ..entry });
                    }
                }
                Some(Node::Text(text)) => entries.push(Entry { name: dotted(&[], &key).map_err(refuse)?, text, line }),
                None => break,
            }
        }
        // A key of the map's own replaces the merged one of that name, with its whole section.
        merged.retain(|entry| !lines.contains_key(entry.name.split('.').next().unwrap_or_default()));
        Ok(Node::Map([merged, entries].concat()))
    }
}
