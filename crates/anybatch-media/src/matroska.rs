//! Just enough Matroska (RFC 9559) to pipe RGB frames into ffmpeg with their times, which bare frames do not have.

use std::time::Duration;

use anybatch_dataset::Size;

const EBML: u32 = 0x1a45_dfa3;
const DOC_TYPE: u32 = 0x4282;
const SEGMENT: u32 = 0x1853_8067;
const INFO: u32 = 0x1549_a966;
const TIMESTAMP_SCALE: u32 = 0x2a_d7b1;
const TRACKS: u32 = 0x1654_ae6b;
const TRACK_ENTRY: u32 = 0xae;
const TRACK_NUMBER: u32 = 0xd7;
const TRACK_TYPE: u32 = 0x83;
const CODEC_ID: u32 = 0x86;
const DEFAULT_DURATION: u32 = 0x23_e383;
const VIDEO: u32 = 0xe0;
const PIXEL_WIDTH: u32 = 0xb0;
const PIXEL_HEIGHT: u32 = 0xba;
const UNCOMPRESSED_FOURCC: u32 = 0x2e_b524;
const CLUSTER: u32 = 0x1f43_b675;
const TIMESTAMP: u32 = 0xe7;
const SIMPLE_BLOCK: u32 = 0xa3;

const UNKNOWN_LENGTH: usize = (1 << 56) - 1;
/// Track 1, at its cluster's time, and a keyframe.
const BLOCK_HEADER: [u8; 4] = [0x81, 0, 0, 0x80];

/// What precedes an element's content. Every length takes eight bytes.
fn opening(id: u32, length: usize) -> Vec<u8> {
    let id = id.to_be_bytes().into_iter().skip_while(|&byte| byte == 0);
    id.chain(((1 << 56) | length as u64).to_be_bytes()).collect()
}

fn element(id: u32, content: &[u8]) -> Vec<u8> {
    [&opening(id, content.len()), content].concat()
}

fn number(id: u32, value: u64) -> Vec<u8> {
    element(id, &value.to_be_bytes())
}

/// Begins the stream. `interval` gives the encoder its frame rate, and the last frame its length.
pub(crate) fn header(size: Size, interval: Duration) -> Vec<u8> {
    let video = [
        number(PIXEL_WIDTH, size.width.into()),
        number(PIXEL_HEIGHT, size.height.into()),
        element(UNCOMPRESSED_FOURCC, b"RGB\x18"),
    ];
    let track = [
        number(TRACK_NUMBER, 1),
        number(TRACK_TYPE, 1),
        element(CODEC_ID, b"V_UNCOMPRESSED"),
        number(DEFAULT_DURATION, interval.as_nanos() as u64),
        element(VIDEO, &video.concat()),
    ];
    [
        element(EBML, &element(DOC_TYPE, b"matroska")),
        opening(SEGMENT, UNKNOWN_LENGTH),
        // In nanoseconds, so times are in microseconds.
        element(INFO, &number(TIMESTAMP_SCALE, 1000)),
        element(TRACKS, &element(TRACK_ENTRY, &track.concat())),
    ]
    .concat()
}

/// What precedes a frame of this many bytes.
pub(crate) fn frame_header(time: Duration, bytes: usize) -> Vec<u8> {
    let timestamp = number(TIMESTAMP, time.as_micros() as u64);
    let content = [timestamp, opening(SIMPLE_BLOCK, BLOCK_HEADER.len() + bytes), BLOCK_HEADER.into()].concat();
    [opening(CLUSTER, content.len() + bytes), content].concat()
}
