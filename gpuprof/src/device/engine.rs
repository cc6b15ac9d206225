//! Where a DCGM host engine listens, and whether one does.

use std::fmt;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};

const DEFAULT_PORT: u16 = dcgm_sys::DCGM_HE_PORT_NUMBER as u16;
/// The room in a `sockaddr_un`.
const MAX_PATH: usize = 107;

/// The address of a host engine. Two spellings of one address are equal, short of asking DNS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum EngineAddress {
    Tcp { host: String, port: u16 },
    Socket(String),
}

impl EngineAddress {
    /// The engine that `GPUPROF_DCGM_HOST` names, or what is wrong with the variable.
    pub(crate) fn configured() -> Option<Result<Self, String>> {
        let text = std::env::var_os("GPUPROF_DCGM_HOST")?;
        let text = Some(text.to_string_lossy()).filter(|text| !text.trim().is_empty())?;
        Some(text.parse().map_err(|problem| format!("GPUPROF_DCGM_HOST: {problem}")))
    }

    /// The engine that listens at one of DCGM's default addresses, if any does.
    pub(crate) fn running() -> Option<Self> {
        let tcp = Self::Tcp { host: "127.0.0.1".into(), port: DEFAULT_PORT };
        [tcp, Self::Socket("/tmp/nv-hostengine".into())].into_iter().find(|address| {
            // Loopback answers at once, unless a frozen engine's backlog is full.
            let answer = address.answers(Duration::from_millis(200));
            answer.err().is_none_or(|error| error.kind() == ErrorKind::TimedOut)
        })
    }

    /// The engine's host, unless that is this machine.
    pub(crate) fn other_machine(&self) -> Option<&str> {
        let Self::Tcp { host, .. } = self else { return None };
        (!unbracketed(host).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())).then_some(host)
    }

    /// Whether something accepts a connection here. It needs no libdcgm, and takes no longer than `bound`.
    pub(crate) fn answers(&self, bound: Duration) -> io::Result<()> {
        self.connect(bound).map(drop)
    }

    /// Whether the engine shows no sign of life within `bound`.
    ///
    /// The kernel accepts a connection for a frozen engine too, but only a running one hangs up on a client that has
    /// nothing to say. It does so on a thread of its own, however busy it is with another request.
    pub(crate) fn is_frozen(&self, bound: Duration) -> bool {
        let deadline = Instant::now() + bound;
        let hung_up = self.connect(bound).and_then(|mut socket| {
            let left = deadline.saturating_duration_since(Instant::now());
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            socket.shutdown(Shutdown::Write)?;
            socket.read_exact(&mut [0])
        });
        hung_up.is_err_and(|error| matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock))
    }

    fn connect(&self, bound: Duration) -> io::Result<Socket> {
        let (host, port) = match self {
            Self::Tcp { host, port } => (unbracketed(host).to_owned(), *port),
            Self::Socket(path) => {
                // A blocking connect would wait for as long as the backlog is full.
                let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
                socket.set_nonblocking(true)?;
                return socket.connect(&SockAddr::unix(path)?).map(|()| socket).map_err(|error| match error
                    .kind()
                {
                    ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
                    _ => error,
                });
            }
        };
        let connect =
            move |address: SocketAddr| TcpStream::connect_timeout(&address, bound).map(Socket::from);
        if let Ok(ip) = host.parse() {
            return connect(SocketAddr::new(ip, port));
        }
        // The resolver has no timeout of the caller's choosing.
        let (sender, answer) = mpsc::channel();
        std::thread::Builder::new().name("gpuprof-resolve".into()).spawn(move || {
            let none = Err(ErrorKind::NotFound.into());
            let first = |all: std::vec::IntoIter<_>| {
                all.fold(none, |earlier, next| earlier.or_else(|_| connect(next)))
            };
            let _ = sender.send((host, port).to_socket_addrs().and_then(first));
        })?;
        answer.recv_timeout(bound).unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))
    }
}

fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

impl FromStr for EngineAddress {
    type Err = String;

    /// Takes `host`, `host:port` or a socket's path, with or without dcgmi's `tcp://` or `unix://`.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let scheme = |name: &str| text.split_once("://").filter(|(is, _)| is.eq_ignore_ascii_case(name));
        let is_path = text.contains('/') && !text.contains("://");
        if let Some(path) = scheme("unix").map(|(_, path)| path.trim_start()).or(is_path.then_some(text)) {
            // Without a slash it would read back as a host.
            let path = if path.is_empty() || path.contains('/') { path.into() } else { format!("./{path}") };
            return match path.len() {
                1..=MAX_PATH if !path.contains('\0') && !path.contains("://") => Ok(Self::Socket(path)),
                _ => Err(format!("{path:?} is not a socket's path of 1 to {MAX_PATH} bytes")),
            };
        }
        let text = scheme("tcp").map_or(text, |(_, rest)| rest);
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok().filter(|&port| port != 0)),
            _ => (text, Some(DEFAULT_PORT)),
        };
        let is_name = (1..=253).contains(&host.len())
            && host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        let ipv6 = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_ipv6 = ipv6.is_some_and(|ip| ip.parse::<std::net::Ipv6Addr>().is_ok());
        match port.filter(|_| is_name || is_ipv6) {
            Some(port) if host.eq_ignore_ascii_case("localhost") => {
                Ok(Self::Tcp { host: "127.0.0.1".into(), port })
            }
            Some(port) => Ok(Self::Tcp { host: host.to_ascii_lowercase(), port }),
            None => Err(format!("{text:?} is not a host, a host:port or a socket's path")),
        }
    }
}

impl fmt::Display for EngineAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Socket(path) => f.write_str(path),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_addresses_as_people_type_them() {
        for (text, expected) in [
            (" Node7\n", "node7:5555"),
            ("localhost:6000", "127.0.0.1:6000"),
            ("TCP://10.0.0.1:6000", "10.0.0.1:6000"),
            ("[::1]", "[::1]:5555"),
            ("[::1]:6000", "[::1]:6000"),
            ("unix:///run/Engine", "/run/Engine"),
            ("./engine", "./engine"),
            ("unix://engine\r\n", "./engine"),
        ] {
            assert_eq!(text.parse::<EngineAddress>().unwrap().to_string(), expected);
        }
        for text in
            ["", ":5555", "node:", "node:0", "node:65536", "a b", "::1", "http://node", &"/a".repeat(54)]
        {
            assert!(text.parse::<EngineAddress>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        /// A route gives its address as text, which must lead back to the same engine.
        #[test]
        fn an_address_reads_back(text in "([a-cA-C019:/. é\\[\\]-]|::1|tcp://|unix://|LocalHost){0,6}") {
            if let Ok(address) = text.parse::<EngineAddress>() {
                prop_assert_eq!(address.to_string().parse(), Ok(address));
            }
        }
    }
}
