//! Shows a run on stderr: a bar on a terminal, and plain lines in a log.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anybatch_compat::command_line;
use anybatch_core::{Bytes, duration};
use anybatch_run::{EvalRow, Event, FrameScores, Observer, Scores, StepRow, Worker};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::Callbacks;

/// In a log, a step is reported at most this often, apart from the first and the last.
const LOG_EVERY: Duration = Duration::from_secs(20);
/// The weight of the newest step in the smoothed speed and loss.
const SMOOTHING: f64 = 0.2;

pub(crate) struct Console<'a> {
    callbacks: Option<&'a dyn Callbacks>,
    resume: Resume<'a>,
    is_asked_to_stop: AtomicBool,
    bar: ProgressBar,
    run: Mutex<Option<Run>>,
    /// When a pass that is not training began, or was last reported in a log.
    pass_logged: Mutex<Option<Instant>>,
    worker: Worker,
}

/// How the user would resume an interrupted run.
#[derive(Clone, Copy)]
pub(crate) enum Resume<'a> {
    /// With the same command line, which is without the program's name.
    Arguments(&'a [OsString]),
    /// With the same call of `anybatch.train`.
    Keywords,
    /// From the run's recipe.
    Recipe,
}

struct Run {
    /// Steps done before a resume.
    done: u64,
    steps: u64,
    epochs: u64,
    budget: u64,
    started: Instant,
    logged: Option<Instant>,
    /// Smoothed: seconds per step, and the loss.
    recent: Option<(f64, f64)>,
}

pub(crate) fn score(value: Option<f64>) -> String {
    value.map_or("  n/a".into(), |value| format!("{value:.3}"))
}

fn headline(scores: &Scores) -> String {
    let scores = match scores {
        Scores::Objects(scores) => scores,
        Scores::Frames(FrameScores { psnr, ssim, bicubic_psnr, bicubic_ssim }) => {
            return format!("PSNR {psnr:.2}  SSIM {ssim:.3}  (bicubic {bicubic_psnr:.2}, {bicubic_ssim:.3})");
        }
    };
    let pair = |stats: [Option<f64>; 12]| format!("AP {}  AP50 {}", score(stats[0]), score(stats[1]));
    let masks = scores.masks.as_ref().map(|masks| format!("  mask {}", pair(masks.stats)));
    let uncapped = scores.uncapped_ap.map(|ap| format!("  uncapped AP {ap:.3}"));
    pair(scores.boxes.stats) + &masks.unwrap_or_default() + &uncapped.unwrap_or_default()
}

fn val_loss(row: &EvalRow) -> String {
    row.val_loss.map(|loss| format!("  val loss {loss:.3}")).unwrap_or_default()
}

impl Run {
    fn status(&mut self, row: &StepRow) -> String {
        let smooth = |old: f64, new: f64| if new.is_finite() { old + (new - old) * SMOOTHING } else { old };
        let now = (row.step_seconds + row.data_wait_seconds, row.loss);
        let (seconds, loss) = self.recent.map_or(now, |(seconds, loss)| (smooth(seconds, now.0), smooth(loss, now.1)));
        self.recent = Some((seconds, loss));
        // The whole run's pace, since it includes evaluation.
        let left =
            self.started.elapsed().as_secs_f64() / (row.step - self.done) as f64 * (self.steps - row.step) as f64;
        let speed = row.images as f64 / seconds;
        format!(
            "loss {loss:.3}  {speed:.*} img/s  memory {} of {}  {} left",
            if speed < 10.0 { 2 } else { 0 },
            Bytes(row.peak_bytes),
            Bytes(self.budget),
            duration(left)
        )
    }
}

/// The same arguments, for this run folder.
fn resume_command(arguments: &[OsString], run: &Path) -> String {
    let mut words: Vec<_> = arguments.iter().skip(1).map(|word| word.to_string_lossy()).collect();
    let mut operands = words.split_off(words.iter().position(|word| word == "--").unwrap_or(words.len()));
    if !words.iter().any(|word| word == "--out" || word.starts_with("--out=")) {
        words.extend(["--out".into(), run.to_string_lossy()]);
    }
    words.retain(|word| word != "--resume");
    words.push("--resume".into());
    words.append(&mut operands);
    command_line(words.iter().map(|word| &**word))
}

impl<'a> Console<'a> {
    pub(crate) fn new(worker: &Worker, callbacks: Option<&'a dyn Callbacks>) -> Self {
        let draws = worker.leads() && !callbacks.is_some_and(Callbacks::has_screen);
        Self {
            callbacks,
            resume: Resume::Recipe,
            is_asked_to_stop: AtomicBool::new(false),
            bar: if draws { ProgressBar::new(0) } else { ProgressBar::hidden() },
            run: Mutex::new(None),
            pass_logged: Mutex::new(None),
            worker: worker.clone(),
        }
    }

    pub(crate) fn resumes_by(&mut self, resume: Resume<'a>) {
        self.resume = resume;
    }

    fn line(&self, text: &str) {
        match self.callbacks.filter(|callbacks| callbacks.has_screen()) {
            Some(callbacks) => callbacks.show(text),
            None => self.bar.suspend(|| writeln!(io::stderr(), "{text}").unwrap_or(())),
        }
    }

    fn tell_callbacks(&self, row: &impl Serialize) {
        let callbacks = self.callbacks.filter(|_| self.worker.leads());
        if callbacks
            .is_some_and(|callbacks| callbacks.on_row(&serde_json::to_string(row).expect("rows have string keys")))
        {
            self.is_asked_to_stop.store(true, Ordering::Relaxed);
        }
    }

    fn resumable(&self, run: &Path, step: u64) {
        let how = match self.resume {
            Resume::Arguments(arguments) => resume_command(arguments, run),
            Resume::Keywords => {
                let out = serde_json::Value::from(run.to_string_lossy());
                format!("call anybatch.train again with out={out}, resume=True")
            }
            Resume::Recipe => command_line([&*run.to_string_lossy(), "--resume"].into_iter()),
        };
        self.line(&format!("saved    a checkpoint after step {step}"));
        self.line(&format!("resume   {how}"));
    }

    fn draw(&self, prefix: String, done: u64, total: u64) {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}  {msg}").expect("a valid template");
        self.bar.set_style(style);
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.bar.set_prefix(prefix);
    }

    /// A log has no bar, so there a long download or prediction gets a line now and then.
    fn log_pass(&self, task: &str, done: usize, total: usize) {
        let mut logged = self.pass_logged.lock().expect("nothing panics while showing an event");
        if done == total {
            *logged = None;
        } else if logged.get_or_insert_with(Instant::now).elapsed() >= LOG_EVERY {
            self.line(&format!("{task} {done}/{total}"));
            *logged = Some(Instant::now());
        }
    }

    fn stepped(&self, run: &mut Run, row: &StepRow) {
        let (epoch, status) = (format!("epoch {}/{}", row.epoch, run.epochs), run.status(row));
        if !self.bar.is_hidden() {
            self.draw(epoch, row.step, run.steps);
            self.bar.set_message(status);
        } else if row.step == run.steps || run.logged.is_none_or(|logged| logged.elapsed() >= LOG_EVERY) {
            self.line(&format!("{epoch}  step {}/{}  {status}", row.step, run.steps));
            run.logged = Some(Instant::now());
        }
    }

    fn show(&self, event: Event<'_>) {
        let mut run = self.run.lock().expect("nothing panics while showing an event");
        match (event, run.as_mut()) {
            (Event::Trouble(text), _) if self.worker.ranks > 1 => {
                self.line(&format!("warning: worker {}: {text}", self.worker.rank));
            }
            _ if !self.worker.leads() => {}
            (Event::Fact(heading, text), _) => self.line(&format!("{heading:<8} {text}")),
            (Event::Warning(text) | Event::Trouble(text), _) => {
                self.line(&format!("warning: {}", text.trim_start_matches("warning: ")));
            }
            (Event::Progress { task, done, total }, None) if self.bar.is_hidden() => self.log_pass(task, done, total),
            (Event::Progress { done, total, .. }, None) if done == total => {
                self.bar.set_style(ProgressStyle::with_template("").expect("a valid template"));
                self.bar.force_draw();
            }
            (Event::Progress { task, done, total }, _) => self.draw(task.to_owned(), done as u64, total as u64),
            (Event::Started { done, steps, epochs, budget }, _) => {
                *run = Some(Run { done, steps, epochs, budget, started: Instant::now(), logged: None, recent: None });
                self.draw(format!("epoch 1/{epochs}"), done, steps);
            }
            (Event::Stepped(row), Some(run)) => self.stepped(run, row),
            (Event::Evaluated { row, is_best }, Some(run)) => self.line(&format!(
                "epoch {}/{}  step {}/{}  loss {:.3}{}  {}{}",
                row.epoch,
                run.epochs,
                row.step,
                run.steps,
                run.recent.map_or(f64::NAN, |(_, loss)| loss),
                val_loss(row),
                headline(&row.eval),
                if is_best { "  best" } else { "" }
            )),
            (Event::Resumable { run, step }, _) => self.resumable(run, step),
            (Event::Stepped(_) | Event::Evaluated { .. }, None) => {}
        }
    }
}

impl Observer for Console<'_> {
    fn on(&self, event: Event<'_>) {
        self.show(event);
        match event {
            Event::Stepped(row) => self.tell_callbacks(row),
            Event::Evaluated { row, .. } => self.tell_callbacks(row),
            _ => {}
        }
    }

    fn wants_to_stop(&self) -> bool {
        self.is_asked_to_stop.load(Ordering::Relaxed)
    }
}

impl Drop for Console<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
