//! Downloads from a server on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Once};
use std::{fs, thread};

use anybatch_core::{Error, Result};
use anybatch_download::{Address, Download};
use tempfile::TempDir;

/// RFC 1321 gives its MD5 as f96b697d7cb7938d525a2f31aaf161d0.
const BODY: &str = "message digest";
const IN_THE_ZOO: &str = "detectron2://made-up/1/model_final_f96b69.pkl";

struct Server {
    url: String,
    paths: Arc<Mutex<Vec<String>>>,
    /// Each request's `Range` and `If-Range`, in lower case.
    ranges: Arc<Mutex<Vec<String>>>,
    go_on: Sender<()>,
}

/// Gives these answers in turn. At every `|` it waits for a message to `go_on`.
fn serve(answers: Vec<String>) -> Server {
    let (listener, paths) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let ((go_on, gate), ranges) = (channel(), Arc::<Mutex<Vec<_>>>::default());
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = Server { url, paths: Arc::clone(&paths), ranges: Arc::clone(&ranges), go_on };
    thread::spawn(move || {
        for answer in answers {
            let mut stream = listener.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(std::io::Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            paths.lock().unwrap().push(request[0].split(' ').nth(1).unwrap().to_owned());
            let headers = request.iter().map(|line| line.to_lowercase()).filter(|line| line.contains("range: "));
            ranges.lock().unwrap().push(headers.collect::<Vec<_>>().join("; "));
            for (index, part) in answer.split('|').enumerate() {
                if index > 0 && gate.recv().is_err() {
                    return;
                }
                stream.write_all(part.as_bytes()).ok();
            }
        }
    });
    server
}

fn answer(status: &str, length: usize, body: &str) -> String {
    format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}")
}

fn whole(body: &str) -> String {
    answer("200 OK", body.replace('|', "").len(), body)
}

fn from_mirror(mirror: &str, cache: &Path) -> Download {
    Download::new(Address::parse(IN_THE_ZOO).unwrap(), cache, Some(mirror))
}

fn fetch(download: &Download) -> Result<()> {
    download.fetch(&|_, _| Ok(()), "Or do without")
}

#[test]
fn a_mirror_is_asked_by_host_and_path_and_may_redirect() {
    let server = serve(vec![answer("302 Found\r\nLocation: /elsewhere", 0, ""), whole(BODY)]);
    let cache = TempDir::new().unwrap();
    let download = from_mirror(&format!("{}/base/", server.url), cache.path());
    assert!(!download.is_cached());
    fetch(&download).unwrap();
    assert!(download.is_cached());
    assert_eq!(fs::read_to_string(&download.path).unwrap(), BODY);
    let first = "/base/dl.fbaipublicfiles.com/detectron2/made-up/1/model_final_f96b69.pkl";
    assert_eq!(*server.paths.lock().unwrap(), [first, "/elsewhere"]);

    // One machine's cache is a mirror for another, and a copy that has gone bad is fetched again.
    let other = TempDir::new().unwrap();
    let copy = from_mirror(cache.path().to_str().unwrap(), other.path());
    fetch(&copy)
        .and_then(|()| fs::write(&copy.path, "rotten").map_err(|error| Error::Failed(error.to_string())))
        .unwrap();
    assert!(!copy.is_cached());
    fetch(&copy).unwrap();
    assert_eq!(fs::read_to_string(&copy.path).unwrap(), BODY);
}

#[test]
fn a_bad_answer_leaves_nothing_and_says_what_to_fetch_and_where_to_put_it() {
    for (reply, in_the_zoo, words) in [
        (answer("404 Not Found", 0, ""), true, "404"),
        (whole("another message"), true, "the published MD5 begins with f96b69"),
        (answer("200 OK", 100, BODY), false, "in 4 attempts"),
        (answer("206 Partial Content\r\nContent-Range: bytes 0-6/14", 7, "message"), false, "only a part"),
        (whole("\n<!DOCTYPE html>Sign in"), false, "a web page"),
        (whole(""), false, "empty"),
    ] {
        let (server, cache) = (serve(vec![reply; 4]), TempDir::new().unwrap());
        let own = format!("{}/w.pt", server.url);
        let download = if in_the_zoo {
            from_mirror(&server.url, cache.path())
        } else {
            Download::new(Address::parse(&own.replace("//", "//me:secret@")).unwrap(), cache.path(), Some("unused"))
        };
        let Err(Error::Refused(message)) = fetch(&download) else { panic!("{words}: it was kept") };
        let wanted = if in_the_zoo { "https://dl.fbaipublicfiles.com/detectron2/made-up/1/" } else { &own };
        for part in [words, wanted, download.path.to_str().unwrap(), "Or do without"] {
            assert!(message.contains(part) && !message.contains("secret"), "{part}: {message}");
        }
        assert_eq!(server.paths.lock().unwrap().len(), if words.contains("attempts") { 4 } else { 1 });
        let left = fs::read_dir(download.path.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
        assert_eq!(left.collect::<Vec<_>>(), [download.path.with_added_extension("lock")]);
    }
}

#[test]
fn several_at_once_make_one_request_and_all_see_its_progress() {
    // The rest is sent only when all three have seen the first seven bytes.
    let (server, cache) = (serve(vec![whole("message||| digest")]), TempDir::new().unwrap());
    let download = from_mirror(&server.url, cache.path());
    let follow = || {
        let seen = Once::new();
        let watch = |done: u64, total: Option<u64>| {
            if (done, total) == (7, Some(14)) {
                seen.call_once(|| server.go_on.send(()).unwrap());
            }
            Ok(())
        };
        download.fetch(&watch, "").unwrap();
        assert_eq!(fs::read_to_string(&download.path).unwrap(), BODY);
    };
    thread::scope(|scope| drop([(); 3].map(|()| scope.spawn(follow))));
    assert_eq!(server.paths.lock().unwrap().len(), 1);
}

#[test]
fn a_silent_server_does_not_hold_up_an_interrupt() {
    let (server, cache) = (serve(vec![whole("message| digest")]), TempDir::new().unwrap());
    let download = from_mirror(&server.url, cache.path());
    let outcome = download.fetch(&|done, _| if done == 7 { Err(Error::Interrupted) } else { Ok(()) }, "");
    assert!(matches!(outcome, Err(Error::Interrupted)));
    // A transfer that has ended and cannot resume removes its draft, so this one was not waited for.
    assert!(download.path.with_added_extension("partial").exists() && !download.path.exists());
}

const TAG: &str = "ETag: \"one\"";
const DATED: &str = "Last-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\nDate: Tue, 02 Jan 2024 00:00:00 GMT";
const OTHER_BODY: &str = "another summary";

/// The connection closes after seven bytes.
fn broken_off(headers: &str) -> String {
    answer(&format!("200 OK\r\n{headers}"), BODY.len(), &BODY[..7])
}

fn part(headers: &str, range: &str, body: &str) -> String {
    answer(&format!("206 Partial Content\r\n{headers}\r\nContent-Range: bytes {range}"), body.len(), body)
}

/// It has no published hash, which would hide a wrong join.
fn own_file(server: &Server, cache: &Path) -> Download {
    Download::new(Address::parse(&format!("{}/w.pt", server.url)).unwrap(), cache, None)
}

/// The file's content, and the ranges that were asked for.
fn fetched(answers: Vec<String>) -> (String, Vec<String>) {
    let (server, cache) = (serve(answers), TempDir::new().unwrap());
    let download = own_file(&server, cache.path());
    fetch(&download).unwrap();
    (fs::read_to_string(&download.path).unwrap(), server.ranges.lock().unwrap().clone())
}

#[test]
fn a_busy_server_and_a_dropped_connection_are_tried_again() {
    let answers = vec![answer("503 Service Unavailable", 0, ""), String::new(), whole(BODY)];
    assert_eq!(fetched(answers).0, BODY);
}

#[test]
fn a_download_resumes_for_as_long_as_it_gains() {
    for (headers, validator) in [(TAG, "\"one\""), (DATED, "mon, 01 jan 2024 00:00:00 gmt")] {
        let bytes = (7..14).map(|at| part(headers, &format!("{at}-{at}/14"), &BODY[at..=at]));
        let (content, ranges) = fetched([broken_off(headers)].into_iter().chain(bytes).collect());
        assert_eq!((&*content, &ranges[1]), (BODY, &format!("range: bytes=7-; if-range: {validator}")));
    }
}

#[test]
fn the_next_command_resumes_a_download_that_failed() {
    let server = serve(vec![broken_off(TAG), answer("403 Forbidden", 0, ""), part(TAG, "7-13/14", &BODY[7..])]);
    let cache = TempDir::new().unwrap();
    assert!(fetch(&own_file(&server, cache.path())).unwrap_err().to_string().contains("The same command resumes"));
    let download = own_file(&server, cache.path());
    fetch(&download).unwrap();
    assert_eq!(fs::read_to_string(&download.path).unwrap(), BODY);
}

#[test]
fn pieces_of_two_files_are_never_joined() {
    let same_second = "Last-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\nDate: Mon, 01 Jan 2024 00:00:00 GMT";
    for headers in ["Server: plain", "ETag: W/\"weak\"", same_second] {
        let (content, ranges) = fetched(vec![broken_off(headers), whole(OTHER_BODY)]);
        assert_eq!((&*content, &*ranges[1]), (OTHER_BODY, ""), "{headers}");
    }
    let moved = answer("302 Found\r\nLocation: /newer.pt", 0, "");
    // After the first, these are servers that ignore `If-Range` or get the range wrong.
    for replies in [
        vec![],
        vec![part("ETag: \"two\"", "7-13/14", "XXXXXXX")],
        vec![part("Server: plain", "7-13/14", "XXXXXXX")],
        vec![part(TAG, "7-14/15", "XXXXXXXX")],
        vec![part(TAG, "6-13/14", "XXXXXXXX")],
        vec![moved, part(TAG, "7-13/14", "XXXXXXX")],
        vec![answer("416 Range Not Satisfiable", 0, "")],
    ] {
        let answers = [vec![broken_off(TAG)], replies.clone(), vec![whole(OTHER_BODY)]].concat();
        assert_eq!(fetched(answers).0, OTHER_BODY, "{replies:?}");
    }
}
