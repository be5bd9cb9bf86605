//! Reads a running CoreDNS: its Corefile and the files that it refers to, as that process sees them, and its metrics.

use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use whydns_diagnose::model::{ResolverMetrics, corefile::Files};

use super::{
    namespaces::Namespace,
    pod::{find_inside, read_up_to},
};

/// The most that is read of one file, which is the most that a ConfigMap holds.
const MAX_FILE: u64 = 1 << 20;
/// The most files of one glob.
const MAX_MATCHES: usize = 64;

pub struct CorednsFiles {
    pub pid: u32,
    pub corefile: String,
    folder: PathBuf,
}

impl CorednsFiles {
    /// Those of the first process in `namespace` that was given a Corefile with `-conf`.
    pub fn find(namespace: &Namespace) -> Option<Self> {
        namespace.processes().find_map(|pid| {
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
            let path = line
                .split(['\0', '='])
                .skip_while(|word| !matches!(*word, "-conf" | "--conf"))
                .nth(1)?;
            let (corefile, _) = read_up_to(pid, path, MAX_FILE)?;
            Some(Self { pid, corefile, folder: Path::new(path).parent()?.into() })
        })
    }

    /// The paths that `pattern` matches. Only its last part can have wildcards.
    fn matches(&self, pattern: &str) -> Option<Vec<PathBuf>> {
        let pattern = self.folder.join(pattern);
        let (folder, last) = pattern.parent().zip(pattern.file_name()?.to_str())?;
        let glob = wildmatch::WildMatch::new(last);
        let opened = find_inside(self.pid, folder.to_str()?)?;
        let entries = fs::read_dir(format!("/proc/self/fd/{}", opened.as_raw_fd())).ok()?;
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let mut paths: Vec<_> = names
            .filter(|name| glob.matches(name))
            .take(MAX_MATCHES)
            .map(|name| folder.join(name))
            .collect();
        paths.sort();
        Some(paths)
    }
}

impl Files for CorednsFiles {
    fn read(&self, pattern: &str) -> Vec<(String, String)> {
        let read = |path: PathBuf| {
            Some((path.to_str()?.to_owned(), read_up_to(self.pid, path.to_str()?, MAX_FILE)?.0))
        };
        self.matches(pattern).unwrap_or_default().into_iter().filter_map(read).collect()
    }
}

/// Reads the metrics at `address` twice, `pause` apart. It must run in the pod's network namespace.
pub fn metrics(address: SocketAddr, pause: Duration) -> io::Result<ResolverMetrics> {
    let before = scrape(address)?;
    let started = Instant::now();
    thread::sleep(pause);
    let after = scrape(address)?;
    let queries = |page: &str| sum(page, "coredns_dns_requests_total");
    let api_requests = |code| {
        let metric = format!(r#"coredns_kubernetes_rest_client_requests_total{{code="{code}""#);
        sum(&after, &metric) as u64
    };
    Ok(ResolverMetrics {
        queries_a_second: ((queries(&after) - queries(&before)) / started.elapsed().as_secs_f64())
            as u64,
        over_max_concurrent: sum(&after, "coredns_forward_max_concurrent_rejects_total") as u64,
        failed_reloads: sum(&after, "coredns_reload_failed_total") as u64,
        panics: sum(&after, "coredns_panics_total") as u64,
        api_refusals: api_requests("403"),
        api_errors: api_requests("<error>"),
    })
}

fn scrape(address: SocketAddr) -> io::Result<String> {
    const PATIENCE: Duration = Duration::from_secs(2);
    let deadline = Instant::now() + PATIENCE;
    let mut stream = TcpStream::connect_timeout(&address, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    let (mut page, mut chunk) = (Vec::new(), [0; 16 << 10]);
    while let length @ 1.. = stream.read(&mut chunk)? {
        page.extend(&chunk[..length]);
        if page.len() as u64 > MAX_FILE || Instant::now() > deadline {
            return Err(io::Error::other("they take more than 1 MiB or 2 s"));
        }
    }
    Ok(String::from_utf8_lossy(&page).into())
}

/// The sum of all the series of one metric, whose name may be followed by its first label.
fn sum(page: &str, metric: &str) -> f64 {
    let series = page
        .lines()
        .filter_map(|line| line.strip_prefix(metric))
        .filter(|rest| rest.starts_with(['{', ',', ' ']));
    series.filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}
