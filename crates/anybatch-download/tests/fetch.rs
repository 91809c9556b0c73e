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
    go_on: Sender<()>,
}

/// Gives these answers in turn. At every `|` it waits for a message to `go_on`.
fn serve(answers: Vec<String>) -> Server {
    let (listener, paths) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (go_on, gate) = channel();
    let server = Server { url: format!("http://{}", listener.local_addr().unwrap()), paths: Arc::clone(&paths), go_on };
    thread::spawn(move || {
        for answer in answers {
            let mut stream = listener.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(std::io::Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            paths.lock().unwrap().push(request[0].split(' ').nth(1).unwrap().to_owned());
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
        (answer("200 OK", 100, BODY), false, "cannot download"),
        (whole("\n<!DOCTYPE html>Sign in"), false, "a web page"),
        (whole(""), false, "empty"),
    ] {
        let (server, cache) = (serve(vec![reply]), TempDir::new().unwrap());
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
    // A transfer that has ended removes its draft, so this one was not waited for.
    assert!(download.path.with_added_extension("partial").exists() && !download.path.exists());
}
