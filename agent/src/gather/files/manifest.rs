//! Reads manifests and Corefiles as people save them, and remembers where each object is written.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use serde_saphyr::{Spanned, options::DuplicateKeyPolicy};
use walkdir::WalkDir;
use whydns_diagnose::model::{Source, TextSource};

/// The most text in all. A large chart comes to a few MiB.
const MAX_BYTES: u64 = 32 << 20;
/// The deepest nesting in a manifest. A large chart has about 20 levels.
const MAX_DEPTH: usize = 64;
/// The longest Corefile, which is the most that a ConfigMap holds.
const MAX_COREFILE: usize = 1 << 20;

pub struct Manifest {
    object: Value,
    pub source: Source,
    /// The files of a ConfigMap, each with its text and where that begins.
    pub files: BTreeMap<String, (String, TextSource)>,
}

/// The same document again, for its line numbers.
#[derive(Deserialize)]
struct Lines {
    kind: Option<Spanned<IgnoredAny>>,
    data: Option<BTreeMap<String, Spanned<IgnoredAny>>>,
    items: Option<Vec<Lines>>,
}

pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    let mut room = MAX_BYTES;
    let mut seen = Vec::new();
    for given in paths {
        for path in files_at(given)? {
            if seen.contains(&path) {
                continue;
            }
            let name =
                if path == *"-" { "standard input".into() } else { path.display().to_string() };
            let text = read(&path, &mut room).with_context(|| format!("cannot read {name}"))?;
            manifests.extend(parse(&text, &name).with_context(|| format!("cannot read {name}"))?);
            seen.push(path);
        }
    }
    ensure!(
        !manifests.is_empty(),
        "there is no Corefile and no Kubernetes object in what was given"
    );
    Ok(manifests)
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let is_wanted = |name: &str| {
        name.starts_with("corefile")
            || [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end))
    };
    let entries = WalkDir::new(path).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    for entry in entries
        .filter_entry(|it| it.depth() == 0 || !it.file_name().as_encoded_bytes().starts_with(b"."))
    {
        let entry = entry?;
        if entry.path().is_file() && is_wanted(&entry.file_name().to_string_lossy().to_lowercase())
        {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

/// Reads a file, and takes its size from `room`.
fn read(path: &Path, room: &mut u64) -> Result<String> {
    let input: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(*room + 1).read_to_end(&mut bytes)?;
    *room = room
        .checked_sub(bytes.len() as u64)
        .with_context(|| format!("the input is larger than {} MiB", MAX_BYTES >> 20))?;
    let text = String::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Whether its first words are those of a server block. YAML's are a key, a dash or a bracket.
fn is_a_corefile(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| {
        !(line.starts_with(['-', '{', '[', '%', '`'])
            || line.starts_with("apiVersion")
            || line.ends_with(':')
            || line.split('#').next().is_some_and(|it| it.contains(": ")))
    })
}

fn parse(text: &str, file: &str) -> Result<Vec<Manifest>> {
    if is_a_corefile(text) {
        ensure!(text.len() <= MAX_COREFILE, "a Corefile may have at most 1 MiB");
        ensure!(
            text.contains('{') || text.contains("import"),
            "it is neither a Corefile nor a manifest"
        );
        return Ok(vec![Manifest::of_corefile(text, file)]);
    }
    let mut manifests = Vec::new();
    let mut lines_before = 0;
    let lines = Vec::from_iter(text.split_inclusive('\n'));
    for document in lines.chunk_by(|_, next| !next.starts_with("---")) {
        let text = document.concat();
        let explain = |error: serde_saphyr::Error| {
            let line = lines_before + error.location().map_or(1, |it| it.line() as usize);
            let words = error.without_snippet().to_string();
            let hint = if text.contains("{{") {
                ". If it is a template, pipe `helm template` into `whydns audit -f -`"
            } else {
                ""
            };
            anyhow!("line {line}: {}{hint}", words.split(" at line").next().unwrap_or_default())
        };
        let object: Value =
            serde_saphyr::from_str_with_options(&text, options()).map_err(explain)?;
        if let Some(kind) = object["kind"].as_str() {
            let is_worth_it = object["kind"] == "ConfigMap" || object["items"].is_array();
            let positions = is_worth_it
                .then(|| serde_saphyr::from_str_with_options(&text, options()).ok())
                .flatten();
            let kind_at = document.iter().position(|line| line.starts_with("kind:")).unwrap_or(0);
            ensure!(
                may_be_a_kind(kind),
                "line {}: Kubernetes has no kind {kind:?}",
                lines_before + kind_at + 1
            );
            let start = Document { file, lines: document, lines_before };
            start.add(object, positions, kind_at + 1, &mut manifests);
        }
        lines_before += document.len();
    }
    Ok(manifests)
}

/// A misspelt kind would be passed over as one that has nothing to do with DNS.
fn may_be_a_kind(kind: &str) -> bool {
    kind.chars().all(|it| it.is_ascii_alphanumeric())
        && (kind == "ConfigMap" || !kind.eq_ignore_ascii_case("ConfigMap"))
}

/// kubectl lets a later key replace an earlier one, and charts rely on that.
fn options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_depth: MAX_DEPTH, max_nodes: 2_000_000, max_events: 4_000_000 },
    }
}

struct Document<'a> {
    file: &'a str,
    lines: &'a [&'a str],
    lines_before: usize,
}

impl Document<'_> {
    fn source(&self, line: usize) -> Source {
        Source { file: self.file.into(), line: self.lines_before + line }
    }

    /// Adds `object`, or each of its items if it is a list.
    fn add(
        &self,
        mut object: Value,
        positions: Option<Lines>,
        line: usize,
        all: &mut Vec<Manifest>,
    ) {
        let Lines { kind, data, items } =
            positions.unwrap_or(Lines { kind: None, data: None, items: None });
        let line = kind.map_or(line, |it| it.referenced.line() as usize);
        if let Some(Value::Array(objects)) = object.get_mut("items").map(Value::take) {
            let mut positions = items.into_iter().flatten();
            return objects
                .into_iter()
                .filter(Value::is_object)
                .for_each(|item| self.add(item, positions.next(), line, all));
        }
        drop_nulls(&mut object);
        let files = data
            .into_iter()
            .flatten()
            .filter(|_| object["kind"] == "ConfigMap")
            .filter_map(|(name, position)| {
                let text = object["data"][&name].as_str()?.to_owned();
                // The value's position is that of its first word. A block of text begins under its key.
                let at = (position.referenced.line() as usize).min(self.lines.len());
                let has_the_key = |line: &&str| {
                    line.trim_start().trim_start_matches(['"', '\'']).starts_with(&name)
                };
                let key_at =
                    self.lines[..at].iter().rposition(has_the_key).unwrap_or(at.saturating_sub(1));
                let is_verbatim = self.lines[key_at]
                    .split(':')
                    .nth(1)
                    .is_some_and(|it| it.trim_start().starts_with('|'));
                Some((
                    name,
                    (
                        text,
                        TextSource {
                            start: self.source(key_at + 1 + usize::from(is_verbatim)),
                            is_verbatim,
                        },
                    ),
                ))
            });
        all.push(Manifest { files: files.collect(), source: self.source(line), object });
    }
}

/// To Kubernetes, a key with no value is one that was left out.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, it| !it.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

impl Manifest {
    pub fn of_corefile(text: &str, file: &str) -> Self {
        let source = Source { file: file.into(), line: 1 };
        Self {
            object: Value::Null,
            files: [(
                "Corefile".into(),
                (text.into(), TextSource { start: source.clone(), is_verbatim: true }),
            )]
            .into(),
            source,
        }
    }

    pub fn is_a(&self, kind: &str) -> bool {
        self.object["kind"] == kind
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// The object that the API server would list under `resource` for this manifest. A workload gives one pod.
    pub fn served_as(&self, resource: &str) -> Option<Value> {
        let (kind, version) = (self.object["kind"].as_str()?, self.object["apiVersion"].as_str()?);
        let plural = kind
            .to_lowercase()
            .strip_suffix('y')
            .map_or(kind.to_lowercase() + "s", |stem| format!("{stem}ies"));
        let group = |version: &str| {
            version.split('/').next().unwrap_or_default().trim_start_matches("crd.").to_owned()
        };
        let template = ["/spec/template", "/spec/jobTemplate/spec/template"]
            .iter()
            .find_map(|path| self.object.pointer(path));
        let mut object = match template.filter(|it| it["spec"]["containers"].is_array()) {
            Some(template) if resource == "v1/pods" => {
                let metadata = json!({"name": self.name(), "labels": template["metadata"]["labels"], "ownerReferences": [{"kind": kind, "name": self.name()}]});
                json!({"metadata": metadata, "spec": template["spec"]})
            }
            _ if resource.ends_with(&format!("/{plural}")) && group(resource) == group(version) => {
                self.object.clone()
            }
            _ => return None,
        };
        let is_cluster_wide = kind == "Namespace"
            || ["Cluster", "Global", "Admin"].iter().any(|word| kind.contains(word));
        let namespace = self.object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(if is_cluster_wide { "" } else { "default" });
        let metadata = object.get_mut("metadata")?.as_object_mut()?;
        metadata.extend([
            ("namespace".into(), json!(namespace)),
            ("source".into(), json!(self.source)),
        ]);
        if let Some(spec) = object
            .get_mut("spec")
            .and_then(Value::as_object_mut)
            .filter(|_| resource == "networking.k8s.io/v1/networkpolicies")
        {
            let has_egress =
                spec.get("egress").and_then(Value::as_array).is_some_and(|rules| !rules.is_empty());
            spec.entry("policyTypes").or_insert(if has_egress {
                json!(["Ingress", "Egress"])
            } else {
                json!(["Ingress"])
            });
        }
        drop_nulls(&mut object);
        Some(object)
    }
}
