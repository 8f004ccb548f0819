"""Installs the dashboards in Grafana, and annotates them."""
