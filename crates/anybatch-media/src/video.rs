//! Videos as streams of frames, through ffmpeg.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Stdio};
use std::time::Duration;

use anybatch_core::{Error, MIB, Result};
use anybatch_dataset::Size;
use serde_json::Value;

use crate::ffmpeg::{self, Process};
use crate::timeline::{LOGGING_FILTERS, Timeline};
use crate::{matroska, rgb_bytes};

/// Each of a codec's threads holds frames, so a fixed number bounds ffmpeg's memory on any machine.
const THREADS: &str = "2";
/// Allowances for ffmpeg's resident memory: its libraries, and for each pixel of a frame, the reference frames and
/// queues of a decoder and of x264.
const PROGRAM_BYTES: u64 = 80 * MIB;
const DECODER_BYTES_PER_PIXEL: u64 = 50;
const ENCODER_BYTES_PER_PIXEL: u64 = 110;
/// ffmpeg's own assumption for a stream that states no rate.
const DEFAULT_FRAME_RATE: (u32, u32) = (25, 1);
/// Of a written video. It is exact for the usual rates, and MPEG-4 takes no more than 65,535 ticks a second.
const TIME_BASE: &str = "1:60000";

#[derive(Clone, Debug)]
pub struct Video {
    pub path: PathBuf,
    /// Upright.
    pub size: Size,
    /// As the container has it, if it does.
    pub frames: Option<usize>,
    /// From one frame to the next, as the container states it.
    interval: Duration,
    /// From the file's start to the first frame, which the sound may precede.
    delay_seconds: f64,
    /// A pixel's width and height as it is shown.
    pixel_shape: (u32, u32),
    /// What this ffmpeg calls the option that keeps it from repeating and dropping frames.
    pacing_option: &'static str,
    /// Whether this ffmpeg can log a frame's time without buffering it.
    logs_times: bool,
}

fn ratio(value: &Value) -> Option<(u32, u32)> {
    let (above, below) = value.as_str()?.split_once(['/', ':'])?;
    Some((above.parse().ok()?, below.parse().ok()?)).filter(|&(above, below)| above > 0 && below > 0)
}

fn start_seconds(part: &Value) -> Option<f64> {
    part["start_time"].as_str()?.parse().ok()
}

/// The first video stream that is no cover picture, and the container, as ffprobe describes them.
fn describe(path: &Path) -> std::result::Result<(Value, Value), String> {
    let mut command = ffmpeg::command("ffprobe");
    command.args(["-select_streams", "V:0", "-show_streams", "-show_format", "-of", "json"]).args(ffmpeg::input(path));
    let mut process = Process::start(command.stdout(Stdio::piped()))
        .map_err(|why| format!("{why}; install ffmpeg, or give the frames as images"))?;
    let listing =
        serde_json::from_reader::<_, Value>(BufReader::new(process.child.stdout.take().expect("it is piped")));
    process.finish().map_err(|why| format!("{why}; replace the file"))?;
    let parts = listing.ok().and_then(|own| Some((own["streams"].get(0)?.clone(), own["format"].clone())));
    parts.ok_or_else(|| "it has no video stream; replace the file".to_owned())
}

impl Video {
    /// Decodes the first frame, since only that shows the size after any rotation.
    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |why: String| Error::Refused(format!("cannot read the video {}: {why}", path.display()));
        let (stream, container) = describe(path).map_err(refuse)?;
        let (frames, seconds) =
            ratio(&stream["avg_frame_rate"]).or(ratio(&stream["r_frame_rate"])).unwrap_or(DEFAULT_FRAME_RATE);
        let mut video = Self {
            path: path.to_owned(),
            size: Size::default(),
            frames: stream["nb_frames"].as_str().and_then(|count| count.parse().ok()),
            interval: Duration::from_secs(seconds.into()) / frames,
            delay_seconds: start_seconds(&stream).zip(start_seconds(&container)).map_or(0.0, |(own, all)| own - all),
            pixel_shape: ratio(&stream["sample_aspect_ratio"]).unwrap_or((1, 1)),
            pacing_option: if ffmpeg::lists(&["-h", "long"], "-fps_mode") { "-fps_mode" } else { "-vsync" },
            logs_times: ffmpeg::lists(&["-h", "filter=metadata"], "direct"),
        };
        let mut reader = video.decode().map_err(|why| refuse(format!("{why}; install ffmpeg")))?;
        let Ok(Some(size)) = reader.next_size() else {
            let why = reader.process.finish().unwrap_or_else(|why| why);
            let is_ffmpegs_fault =
                ["Unrecognized option", "Option not found", "No such filter"].iter().any(|words| why.contains(words));
            let remedy = if is_ffmpegs_fault { "install another release of ffmpeg" } else { "replace the file" };
            return Err(refuse(format!("no frame can be decoded ({why}); {remedy}")));
        };
        video.size = size;
        if stream["width"] != size.width {
            video.pixel_shape = (video.pixel_shape.1, video.pixel_shape.0);
        }
        Ok(video)
    }

    fn decode(&self) -> std::result::Result<FrameReader, String> {
        let mut command = ffmpeg::command("ffmpeg");
        command.args(["-nostdin", "-filter_threads", "1", "-threads", THREADS]).args(ffmpeg::input(&self.path));
        command.args(["-map", "0:V:0", self.pacing_option, "passthrough", "-threads", "1"]);
        let (timeline, log) =
            Timeline::new(self.interval).map_err(|error| format!("cannot make a temporary file ({error})"))?;
        // Numbered again, frames whose times collide cause no error.
        let filters = [self.logs_times.then_some(LOGGING_FILTERS), Some("setpts=N/TB")];
        command.arg("-vf").arg(filters.into_iter().flatten().collect::<Vec<_>>().join(","));
        command.args(["-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe", "pipe:1"]);
        let mut process = Process::start(command.stdin(log).stdout(Stdio::piped()))?;
        let frames = BufReader::new(process.child.stdout.take().expect("it is piped"));
        Ok(FrameReader { frames, process, timeline: Some(timeline), video: self.clone() })
    }

    /// Every frame once, in order.
    pub fn read(&self) -> Result<FrameReader> {
        self.decode().map_err(|why| cannot_decode(&self.path, &why))
    }

    /// What ffmpeg's processes take to read it, and to write a video of `written`.
    pub fn memory_bytes(&self, written: Option<Size>) -> u64 {
        let writing = written.map_or(0, |size| PROGRAM_BYTES + ENCODER_BYTES_PER_PIXEL * size.pixels());
        PROGRAM_BYTES + DECODER_BYTES_PER_PIXEL * self.size.pixels() + writing
    }

    fn encode(&self, path: &Path) -> Result<Process> {
        let (pixel_width, pixel_height) = self.pixel_shape;
        let mut command = ffmpeg::command("ffmpeg");
        command.args(["-n", "-filter_threads", "1", "-itsoffset", &format!("{:.6}", self.delay_seconds)]);
        command.args(["-f", "matroska", "-i", "pipe:0"]).args(ffmpeg::input(&self.path));
        command.args([self.pacing_option, "passthrough", "-enc_time_base:v", TIME_BASE]);
        command.args(["-map", "0:v", "-map", "1:a?", "-c:a", "aac", "-threads", THREADS]);
        // What players take: chroma at half size, which needs even sides, and colours that say how they were made.
        let filters = "pad=ceil(iw/2)*2:ceil(ih/2)*2,scale=out_color_matrix=bt709,format=yuv420p";
        command.args(["-vf", &format!("{filters},setsar={pixel_width}/{pixel_height}"), "-colorspace", "bt709"]);
        if ffmpeg::lists(&["-encoders"], "libx264") {
            command.args(["-c:v", "libx264", "-preset", "veryfast", "-crf", "18"]);
        } else {
            command.args(["-c:v", "mpeg4", "-q:v", "2"]);
        }
        command.args(["-f", "mp4"]).arg(ffmpeg::address(path)).stdin(Stdio::piped());
        Process::start(&mut command).map_err(|why| cannot_encode(path, &why))
    }
}

fn cannot_decode(path: &Path, why: &str) -> Error {
    Error::Failed(format!("cannot decode {}: {why}; replace the file", path.display()))
}

fn cannot_encode(path: &Path, why: &str) -> Error {
    Error::Failed(format!("cannot write {}: {why}; free space there, or choose another --out", path.display()))
}

pub struct FrameReader {
    /// PPM images, one after another.
    frames: BufReader<ChildStdout>,
    process: Process,
    /// Until a writer takes it.
    timeline: Option<Timeline>,
    video: Video,
}

impl FrameReader {
    /// Begins a new MP4 file with this video's sound. Each frame that is pushed gets the time of the one that was read
    /// at its position.
    pub fn write_like(&mut self, path: &Path, size: Size) -> Result<FrameWriter> {
        let timeline = self.timeline.take().expect("a reader has one writer");
        let mut writer =
            FrameWriter { process: self.video.encode(path)?, timeline, path: path.to_owned(), is_whole: false };
        writer.send(&matroska::header(size, self.video.interval)).map(|()| writer)
    }

    /// Reads a header: the format, the size and the largest pixel value, on a line each.
    fn next_size(&mut self) -> io::Result<Option<Size>> {
        let header = (&mut self.frames).lines().take(3).collect::<io::Result<Vec<_>>>()?;
        let size = header.get(1).and_then(|line| line.split_once(' '));
        Ok(size.and_then(|(width, height)| Some(Size::new(width.parse().ok()?, height.parse().ok()?))))
    }

    fn next_frame(&mut self) -> io::Result<Option<Vec<u8>>> {
        let (Some(size), first) = (self.next_size()?, self.video.size) else { return Ok(None) };
        if size != first {
            return Err(io::Error::other(format!("its size changes from {first} to {size}")));
        }
        let mut rgb = vec![0; rgb_bytes(size)];
        self.frames.read_exact(&mut rgb).map(|()| Some(rgb))
    }

    /// After the last frame. Returns a warning if ffmpeg got past damage.
    pub fn finish(mut self) -> Result<Option<String>> {
        let path = &self.video.path;
        let stderr = self.process.finish().map_err(|why| cannot_decode(path, &why))?;
        let warning = format!("{} is damaged, so frames may be missing or corrupted: {stderr}", path.display());
        Ok((!stderr.is_empty()).then_some(warning))
    }
}

impl Iterator for FrameReader {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_frame().map_err(|error| cannot_decode(&self.video.path, &error.to_string())).transpose()
    }
}

/// Unless it is finished, it leaves no file: an MP4 cannot be played without the index at its end.
pub struct FrameWriter {
    process: Process,
    timeline: Timeline,
    path: PathBuf,
    is_whole: bool,
}

impl FrameWriter {
    pub fn push(&mut self, rgb: &[u8]) -> Result<()> {
        let header = matroska::frame_header(self.timeline.advance(), rgb.len());
        self.send(&header).and_then(|()| self.send(rgb))
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.process.child.stdin.as_mut().expect("it is piped").write_all(bytes).map_err(|error| {
            cannot_encode(&self.path, &self.process.finish().err().unwrap_or_else(|| error.to_string()))
        })
    }

    pub fn finish(mut self) -> Result<()> {
        self.process.finish().map_err(|why| cannot_encode(&self.path, &why))?;
        self.is_whole = true;
        Ok(())
    }
}

impl Drop for FrameWriter {
    fn drop(&mut self) {
        if !self.is_whole {
            // It must be gone first, or it could yet make the file.
            self.process.child.kill().and_then(|()| self.process.child.wait()).ok();
            fs::remove_file(&self.path).ok();
        }
    }
}
