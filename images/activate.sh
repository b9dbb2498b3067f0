# Runs in a new image that has extra packages, and does what `conda install` and `conda activate` would.
# Its standard output is the resulting environment, as JSON.
shopt -s nullglob
exec 3>&1 >&2
export CONDA_PREFIX=/usr

for script in /usr/bin/.*-post-link.sh; do
  name=${script#/usr/bin/.}
  PREFIX=/usr PKG_NAME=${name%-post-link.sh} bash "$script" || { echo "$script failed" && exit 1; }
done
if type -P fc-cache >/dev/null; then fc-cache; fi

for file in /usr/etc/conda/env_vars.d/*.json; do
  eval "$(jq --raw-output 'to_entries[] | "export " + ("\(.key)=\(.value)" | @sh)' "$file")"
done
for script in /usr/etc/conda/activate.d/*.sh; do
  source "$script"
done
jq --null-input --compact-output env >&3
