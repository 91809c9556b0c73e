//! A file's bytes, from a server or from a mirror's folder.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use md5::{Digest, Md5};
use ureq::http::header::{CONTENT_RANGE, DATE, ETAG, HeaderName, IF_RANGE, LAST_MODIFIED, RANGE};
use ureq::http::{Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, ResponseExt};

use crate::draft::Version;
use crate::proxy;

/// How long a server may be silent.
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Url(String),
    File(PathBuf),
}

/// A file's bytes from `start` on. Reading fails if a server sends fewer than it promised.
pub(crate) struct Piece {
    pub(crate) bytes: Box<dyn Read>,
    pub(crate) start: u64,
    pub(crate) version: Version,
}

/// Whether another attempt may go better. A wrong address, a refusal and a bad certificate stay as they are.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind as Kind;
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(ureq::Error::StatusCode(status)) => matches!(status, 408 | 429 | 500 | 502..=504),
        Some(ureq::Error::Timeout(_) | ureq::Error::HostNotFound | ureq::Error::ConnectionFailed) => true,
        Some(ureq::Error::ConnectProxyFailed(why)) => !why.contains("responded 4"),
        Some(_) => false,
        None => {
            matches!(
                error.kind(),
                Kind::UnexpectedEof
                    | Kind::TimedOut
                    | Kind::BrokenPipe
                    | Kind::ConnectionReset
                    | Kind::ConnectionAborted
                    | Kind::ConnectionRefused
                    | Kind::HostUnreachable
                    | Kind::NetworkUnreachable
                    | Kind::NetworkDown
            ) || error.to_string().contains("failed to lookup address")
        }
    }
}

fn header(response: &Response<Body>, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// `If-Range` needs a strong validator (RFC 9110, 13.1.5). A file that was changed in the second of the response may
/// change again under the same date.
fn validator(response: &Response<Body>) -> Option<&str> {
    match header(response, ETAG) {
        Some(tag) => Some(tag).filter(|tag| !tag.starts_with("W/")),
        None => header(response, LAST_MODIFIED).filter(|&date| header(response, DATE).is_some_and(|now| now != date)),
    }
}

fn version(response: &Response<Body>, length: Option<u64>) -> Version {
    // Where redirects ended, without the query, since a signed one is new each time. The path may be secret too.
    let uri = response.get_uri();
    let place = format!("{}:{:?}{}", uri.host().unwrap_or_default(), uri.port_u16(), uri.path());
    let place = format!("{:032x}", u128::from_be_bytes(Md5::digest(place).into()));
    Version { length, validator: validator(response).map(str::to_owned), place }
}

/// The first byte and the file's length, from `bytes FIRST-LAST/LENGTH`.
fn content_range(response: &Response<Body>) -> Option<(u64, u64)> {
    let (range, length) = header(response, CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, length.parse().ok()?))
}

/// `held` is how many bytes there are already, and of which version.
fn request(agent: &Agent, url: &str, held: Option<(u64, &Version)>) -> io::Result<Piece> {
    let mut call = agent.get(url);
    if let Some((start, Version { validator: Some(validator), .. })) = held {
        call = call.header(RANGE, format!("bytes={start}-")).header(IF_RANGE, validator);
    }
    let response = match call.call() {
        Err(ureq::Error::StatusCode(416)) if held.is_some() => return request(agent, url, None),
        outcome => outcome.map_err(ureq::Error::into_io)?,
    };
    let (start, version) = if response.status() == StatusCode::PARTIAL_CONTENT {
        // Some servers ignore `If-Range`, so the part must itself show that it is of the same file.
        let part = content_range(&response).map(|(start, length)| (start, version(&response, Some(length))));
        match (part, held) {
            (Some((start, version)), Some(held)) if (start, &version) == held => (start, version),
            (_, Some(_)) => return request(agent, url, None),
            (_, None) => return Err(io::Error::other("the server sent only a part of the file")),
        }
    } else {
        (0, version(&response, response.body().content_length()))
    };
    Ok(Piece { bytes: Box::new(response.into_body().into_reader()), start, version })
}

/// It follows redirects.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly with only a C compiler")]
fn agent(proxy: Option<Proxy>) -> Agent {
    // The system's own, or those of `SSL_CERT_FILE`, since a company's proxy signs with a root of its own.
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .proxy(proxy)
        .tls_config(tls.build())
        .user_agent(concat!("anybatch/", env!("CARGO_PKG_VERSION")));
    config.timeout_resolve(TIMEOUT).timeout_connect(TIMEOUT).timeout_per_read(TIMEOUT).build().new_agent()
}

impl Origin {
    /// What follows the bytes that are `held`, if the file is still of their version. Otherwise the whole file.
    pub(crate) fn open(&self, held: Option<(u64, &Version)>) -> io::Result<Piece> {
        match self {
            Self::File(path) => {
                let file = File::open(path)?;
                let version = Version { length: Some(file.metadata()?.len()), ..Version::default() };
                Ok(Piece { bytes: Box::new(file), start: 0, version })
            }
            Self::Url(url) => request(&agent(proxy::for_url(url)?), url, held),
        }
    }
}

/// Without a URL's user and password, since messages end up in logs.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Url(url) => {
                let (scheme, rest) = url.split_once("://").unwrap_or_default();
                let login = rest.split('/').next().and_then(|authority| authority.rfind('@'));
                write!(f, "{scheme}://{}", &rest[login.map_or(0, |at| at + 1)..])
            }
        }
    }
}
