//! TensorBoard's event files: `Event` messages of its `event.proto`, framed as TFRecords are.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use anybatch_dataset::masked_crc;
use prost::Message;
use serde_json::Value;

use crate::history::{is_loss, numbers};

/// From this version on, a session's start makes TensorBoard drop what earlier files have from that step on.
const FILE_VERSION: &str = "brain.Event:2";
const SESSION_START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, optional, tag = 2)]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn scalars(row: &Value) -> Vec<Scalar> {
    let scalar = |group: &str, (name, value): (&str, f64)| Scalar {
        tag: format!("{group}/{name}"),
        simple_value: Some(value as f32),
    };
    if let Some(scores) = row.get("eval") {
        let groups = [
            ("val", scores),
            ("val", &row["val_terms"]),
            ("box_ap_by_class", &scores["per_class"]),
            ("mask_ap_by_class", &scores["mask_per_class"]),
        ];
        let loss = row["val_loss"].as_f64().map(|loss| scalar("val", ("loss", loss)));
        let scores = groups.iter().flat_map(|(group, values)| numbers(values).map(|each| scalar(group, each)));
        return scores.chain(loss).collect();
    }
    let logged = numbers(row).filter(|(name, _)| *name != "step");
    logged.map(|each| scalar(if is_loss(each.0) { "train" } else { "run" }, each)).collect()
}

/// One process's file. TensorBoard reads a folder's files in the order of their names.
pub struct Events(File);

impl Events {
    /// `done` steps stand, and whatever earlier files have of later ones is void.
    pub fn create(folder: &Path, done: u64) -> io::Result<Self> {
        let wall_time = now();
        let mut events = Self(File::create(folder.join(format!("events.out.tfevents.{wall_time:.3}.anybatch")))?);
        events.write(&Event { wall_time, file_version: Some(FILE_VERSION.into()), ..Event::default() })?;
        let session_log = Some(SessionLog { status: SESSION_START });
        events.write(&Event { wall_time, step: done + 1, session_log, ..Event::default() }).map(|()| events)
    }

    pub fn add(&mut self, row: &Value) -> io::Result<()> {
        let (step, summary) = (row["step"].as_u64().unwrap_or(0), Some(Summary { value: scalars(row) }));
        self.write(&Event { wall_time: now(), step, summary, ..Event::default() })
    }

    fn write(&mut self, event: &Event) -> io::Result<()> {
        let checksum = |bytes: &[u8]| masked_crc(bytes).to_le_bytes();
        let message = event.encode_to_vec();
        let length = (message.len() as u64).to_le_bytes();
        self.0.write_all(&[&length[..], &checksum(&length), &message, &checksum(&message)].concat())
    }
}
