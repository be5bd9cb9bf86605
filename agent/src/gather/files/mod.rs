//! Serves `audit -f` from manifests, as the API server would once they were applied.

mod manifest;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use whydns_diagnose::{
    model::{
        Evidence, ObjectName, Question, Request, Source,
        corefile::{self, Review},
        kubernetes::{ObjectFilter, ObjectQuery, Scope, Trim},
    },
    wants,
};

use self::manifest::Manifest;
use super::objects::CUSTOM_MAP;

/// Each round can only follow up what the one before has read.
const MAX_ROUNDS: usize = 4;

/// `paths` are files, folders, or `-` for standard input.
pub fn gather(paths: &[PathBuf], question: &Question) -> Result<Evidence> {
    let manifests = manifest::read_all(paths)?;
    let mut evidence = Evidence::default();
    let custom = manifests.iter().rfind(|it| it.is_a("ConfigMap") && it.name() == CUSTOM_MAP);
    let mut corefiles = Vec::from_iter(
        manifests.iter().filter(|it| it.files.contains_key("Corefile") && it.name() != CUSTOM_MAP),
    );
    let stock = Manifest::of_corefile(STOCK_COREFILE, "the usual Corefile");
    if corefiles.is_empty() && custom.is_some() {
        corefiles.push(&stock);
    }
    for (number, manifest) in corefiles.into_iter().enumerate() {
        let key = ObjectName { namespace: String::new(), name: number.to_string() };
        evidence.reviews.0.insert(key, Ok(Some(review(manifest, custom))));
    }
    for _ in 0..MAX_ROUNDS {
        for request in wants(&evidence, question) {
            if let Request::Objects(query, trim) = request {
                let objects = select(&manifests, &query, trim)?;
                evidence.objects.0.insert(query, Ok(objects));
            }
        }
    }
    Ok(evidence)
}

/// What the files of `coredns-custom` are imported into, if no Corefile comes with them.
const STOCK_COREFILE: &str = ".:53 {\nerrors\nhealth {\nlameduck 5s\n}\nready\nkubernetes cluster.local\nprometheus\n\
    forward . /etc/resolv.conf\ncache\nloop\nreload\nimport *.override\n}\nimport *.server\n";

fn review(own: &Manifest, custom: Option<&Manifest>) -> Review {
    let (text, source) = &own.files["Corefile"];
    // A node's cache has a Corefile too, and imports none of those files.
    let custom =
        custom.filter(|_| text.contains("kubernetes")).into_iter().flat_map(|it| &it.files);
    let imports: BTreeMap<_, _> =
        custom.clone().map(|(name, (text, _))| (name.clone(), text.clone())).collect();
    let sources = custom.map(|(name, (_, source))| (Some(name.clone()), source.clone()));
    Review {
        sources: sources.chain([(None, source.clone())]).collect(),
        ..corefile::review(text, &imports)
    }
}

fn select(manifests: &[Manifest], query: &ObjectQuery, Trim(trim): Trim) -> Result<Vec<Value>> {
    let is_selected = |object: &Value| {
        let metadata = &object["metadata"];
        let is_in_scope =
            !matches!(&query.scope, Scope::Namespace(name) if metadata["namespace"] != **name);
        is_in_scope
            && match &query.filter {
                ObjectFilter::All => true,
                ObjectFilter::Get(name) | ObjectFilter::Named(name) => metadata["name"] == **name,
                ObjectFilter::DnsPods => {
                    matches!(metadata["labels"]["k8s-app"].as_str(), Some("kube-dns" | "coredns"))
                }
                ObjectFilter::Node(_) | ObjectFilter::Service(_) => false,
            }
    };
    let mut objects = Vec::new();
    for manifest in manifests {
        if let Some(object) = manifest.served_as(&query.resource).filter(is_selected) {
            let Source { file, line } = &manifest.source;
            objects.push(
                trim(&object.to_string())
                    .map_err(|error| {
                        // The position is that in the JSON, which nobody has seen.
                        anyhow::anyhow!(
                            "{}",
                            error.to_string().split(" at line").next().unwrap_or_default()
                        )
                    })
                    .with_context(|| {
                        format!("{file}:{line}: Kubernetes would refuse this object")
                    })?,
            );
        }
    }
    Ok(objects)
}
