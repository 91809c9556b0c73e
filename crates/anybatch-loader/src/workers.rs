//! The threads, each of which makes one image at a time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use anybatch_dataset::Size;

use crate::augment::blend;
use crate::batch::Frame;
use crate::error::{LoadError, blame};
use crate::geometry::{Rect, Transform, rgb_bytes};
use crate::pool::Part;
use crate::random::{Key, Purpose};
use crate::render::{Renderer, View};
use crate::report::{Stage, Stopwatch};
use crate::scene::CanvasObject;
use crate::source::Source;

pub(crate) struct Annotations {
    pub objects: Vec<CanvasObject>,
    pub frame: Frame,
    pub size: Size,
}

/// An image's position in the stream, and how making it went.
pub(crate) type Reply = (u64, Result<Annotations, LoadError>);

pub(crate) struct Job {
    pub key: Key,
    pub canvas: Part,
    /// The size of the image that `canvas` holds, unless each keeps its own.
    pub extent: Option<Size>,
    pub reply: Sender<Reply>,
}

struct Queue {
    jobs: Mutex<Receiver<Job>>,
    abandoned: AtomicBool,
}

impl Queue {
    fn next(&self) -> Option<Job> {
        let job = self.jobs.lock().unwrap_or_else(PoisonError::into_inner).recv().ok()?;
        (!self.abandoned.load(Ordering::Relaxed)).then_some(job)
    }
}

/// Dropping this waits for the images in hand, and skips the rest.
pub(crate) struct Workers {
    source: Arc<Source>,
    /// `None` only while dropping: closing the channel wakes idle threads.
    jobs: Option<Sender<Job>>,
    queue: Arc<Queue>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub(crate) fn start(source: &Arc<Source>) -> Self {
        let (sender, receiver) = channel();
        let queue = Arc::new(Queue { jobs: Mutex::new(receiver), abandoned: AtomicBool::new(false) });
        let mut workers = Self { source: Arc::clone(source), jobs: Some(sender), queue, threads: Vec::new() };
        workers.double();
        assert!(!workers.threads.is_empty(), "the system refused to start a loader thread");
        workers
    }

    pub(crate) fn count(&self) -> usize {
        self.threads.len()
    }

    /// To at least two, and at most what the configuration allows.
    pub(crate) fn double(&mut self) {
        let wanted = (2 * self.count()).max(2).min(self.source.config.useful_threads());
        let spawn = |number| {
            let (source, queue) = (Arc::clone(&self.source), Arc::clone(&self.queue));
            std::thread::Builder::new().name(format!("loader-{number}")).spawn(move || work(&source, &queue)).ok()
        };
        // Under a limit on threads, fewer of them give the same batches.
        self.threads.extend((self.threads.len()..wanted).map_while(spawn));
    }

    pub(crate) fn submit(&self, job: Job) {
        self.jobs.as_ref().and_then(|jobs| jobs.send(job).ok()).expect("the queue lives as long as the workers");
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.queue.abandoned.store(true, Ordering::Relaxed);
        self.jobs = None;
        for thread in self.threads.drain(..) {
            // Panics were already sent as replies.
            let _ = thread.join();
        }
    }
}

fn work(source: &Source, queue: &Queue) {
    let mut renderer = Renderer::default();
    while let Some(Job { key, mut canvas, extent, reply }) = queue.next() {
        let mut watch = source.clocks.start();
        let make = || Ok(make_image(source, key, &mut renderer, canvas.bytes(), extent, &mut watch));
        // Only a panic is blamed on this sample. An error names its own file, which in a mosaic may be another's.
        let outcome = blame(source.split.sample(key.sample), make).flatten();
        // The last reply lets the loader reclaim the batch's pixels.
        drop(canvas);
        // Nobody listens once the loader is being dropped.
        let _ = reply.send((key.position, outcome));
    }
}

fn make_image(
    source: &Source,
    key: Key,
    renderer: &mut Renderer,
    canvas: &mut [u8],
    extent: Option<Size>,
    watch: &mut Stopwatch<'_>,
) -> Result<Annotations, LoadError> {
    let Source { split, config, augment, .. } = source;
    let sample = split.sample(key.sample);
    if let Some(clips) = config.clips {
        clips.render(sample, augment, key, renderer, canvas, watch)?;
        let frame = Frame { canvas_to_source: Transform::IDENTITY, source: sample.size };
        return Ok(Annotations { objects: Vec::new(), frame, size: clips.size_of(sample) });
    }
    let config = config.narrowed(sample.size, key, augment.combines());
    let size = config.canvas;
    let mut paint = |key: Key, canvas: &mut View<'_>| {
        let scene = augment.draw(split, &config, key);
        let (mut objects, slivers) = scene.objects(|index| split.sample(index));
        watch.lap(Stage::Labels);
        renderer.render(&scene, source, canvas, watch)?;
        blend::erase(canvas, &slivers, &objects, config.fill);
        if augment.copy_paste > 0.0 && augment.is_open(&config, key) {
            blend::copy_paste(canvas, &mut objects, augment.copy_paste, &mut key.rng(Purpose::CopyPaste));
        }
        watch.lap(Stage::Augment);
        Ok(Annotations { objects, frame: scene.frame(split.sample(key.sample).size), size })
    };

    let extent = extent.unwrap_or(size);
    let mut padded = View::whole(&mut canvas[..rgb_bytes(extent)], extent);
    padded.fill_around(Some(Rect::of(size)), config.fill);
    let (canvas, mut rng) = (&mut padded.part(Rect::of(size)), key.rng(Purpose::Mixup));
    let mut annotations = paint(key, canvas)?;
    if augment.is_open(&config, key) && rng.chance(augment.mixup) {
        let mut other = vec![0; rgb_bytes(size)];
        annotations.objects.append(&mut paint(key.partner(), &mut View::whole(&mut other, size))?.objects);
        blend::mix(canvas, &other, &mut rng);
    }
    Ok(annotations)
}
